#pragma once

#include "csrc/runtime/manifest.h"

namespace lazyshard {

struct ShardResult {
  int64_t model;
  std::string fallback;  // Why "auto" did not use shared memory on the CPU, if it did not.
};

// Collective. Shards the manifest's parameters in place, from rank 0's values.
//
// With `model`, this regroups an earlier result after its parameters have changed. Those that are
// sharded already keep their values, and those that another model has taken stay with it.
ShardResult shard_model(Team& team, Manifest manifest, std::optional<int64_t> model = std::nullopt);

// Collective. check_alike for what a caller of shard_model decides by itself, ahead of that call.
void check_arguments(Team& team, const std::string& problem, const std::vector<std::string>& lines);

// True if `parameter` needs no regrouping.
bool is_seated(const at::Tensor& parameter);

// Collective. A sharded copy of rank 0's `tensor`, gathered alone and only while an op reads it.
at::Tensor shard_alone(Team& team, const at::Tensor& tensor,
                       const std::optional<ChunkSpec>& spec = {},
                       std::optional<c10::Device> device = {});

}  // namespace lazyshard
