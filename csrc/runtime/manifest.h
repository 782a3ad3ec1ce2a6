#pragma once

#include "csrc/runtime/team.h"

namespace lazyshard {

struct NamedTensor {
  std::string name;
  at::Tensor tensor;
  std::optional<ChunkSpec> spec{};
  std::optional<c10::ScalarType> used_as{};  // The dtype that mixed precision gives its forward.
};

// Everything that one call to shard() covers. Ranks must agree on all of it.
struct Manifest {
  std::vector<NamedTensor> parameters;
  std::vector<NamedTensor> replicas;  // Parameters that stay whole, with gradients averaged.
  std::vector<NamedTensor> buffers;   // They only start from rank 0's values.
  Transport transport = Transport::kAuto;
  std::optional<int64_t> max_gathered_bytes;
  std::optional<c10::Device> device;  // Where the parameters go, if not where they are.
  std::optional<c10::ScalarType> reduced_as;
  bool offload = false;
  bool keep_gathered = false;  // The window's default is the whole model.

  c10::Device target_device() const {
    return device.value_or(parameters.empty() ? at::kCPU : parameters.front().tensor.device());
  }
};

// For each parameter, the first one that covers the very same memory: itself, unless it is tied.
std::vector<size_t> find_ties(const std::vector<NamedTensor>& parameters);

// How a parameter will be split: by its spec, else as it is already, else evenly.
ChunkLayout layout_of(const NamedTensor& parameter, int ranks);

// The dtype for which a parameter needs room in the window, and what it then takes up there.
c10::ScalarType room_for(const NamedTensor& parameter);
int64_t gathered_size(const ChunkLayout& layout, c10::ScalarType dtype, c10::Device device);

}  // namespace lazyshard
