#pragma once

#include "csrc/runtime/team.h"

namespace lazyshard {

struct NamedTensor {
  std::string name;
  at::Tensor tensor;
};

// Everything that one call to shard() covers. Ranks must agree on all of it.
struct Manifest {
  std::vector<NamedTensor> parameters;
  std::vector<NamedTensor> replicas;  // Parameters that stay whole, with gradients averaged.
  std::vector<NamedTensor> buffers;   // They only start from rank 0's values.
  Transport transport = Transport::kAuto;
  std::optional<int64_t> max_gathered_bytes;
};

// For each parameter, the first one that covers the very same memory: itself, unless it is tied.
std::vector<size_t> find_ties(const std::vector<NamedTensor>& parameters);

// What a tensor takes up in a gathered unit.
int64_t gathered_size(const at::Tensor& tensor, int ranks);

// Collective. Raises the same error on every rank if any rank's manifest cannot be sharded or
// differs from rank 0's. It changes nothing.
void check_manifest(Team& team, const Manifest& manifest);

}  // namespace lazyshard
