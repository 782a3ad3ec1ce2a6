#pragma once

#include "csrc/runtime/context.h"

namespace lazyshard {

struct NamedTensor {
  std::string name;
  at::Tensor tensor;
  bool keeps_dtype = false;  // Mixed precision leaves it alone.
  std::optional<ChunkSpec> chunks{};
  std::optional<c10::ScalarType>
      param_dtype{};  // The dtype that mixed precision gives its forward.
};

// Everything that one call to shard() covers. Ranks must agree on all of it. A caller lists the
// tensors, and apply_options fills in the rest.
struct ModelSpec {
  std::vector<NamedTensor> parameters;
  std::vector<NamedTensor> replicas;  // Parameters that stay whole, with gradients averaged.
  std::vector<NamedTensor> buffers;   // They only start from rank 0's values.
  std::string transport = "auto";
  std::optional<int64_t> max_gathered_bytes;
  std::optional<c10::Device> device;  // Where the parameters go, if not where they are.
  std::optional<c10::ScalarType> reduce_dtype;
  bool offload = false;
  bool keep_gathered = false;  // The cache's default is the whole model.

  c10::Device target_device() const {
    return device.value_or(parameters.empty() ? at::kCPU : parameters.front().tensor.device());
  }
};

// For each parameter, the first one that covers the very same memory: itself, unless it is tied.
std::vector<size_t> find_ties(const std::vector<NamedTensor>& parameters);

// How a parameter will be split: by its spec, else as it is already, else evenly.
ChunkLayout layout_of(const NamedTensor& parameter, int ranks);

// The dtype for which a parameter needs room in the gather cache.
c10::ScalarType gather_dtype_of(const NamedTensor& parameter);

}  // namespace lazyshard
