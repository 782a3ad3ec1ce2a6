#pragma once

#include <lazyshard/options.h>

#include "csrc/control/groups.h"
#include "csrc/runtime/setup/model_spec.h"

namespace lazyshard {

// Collective. check_alike, for what a caller decides by itself ahead of shard_model.
void check_arguments(const Groups& groups, c10::Device device, const std::string& problem,
                     const std::vector<std::string>& lines);

// Collective. Raises the same error on every rank if any rank's options are wrong, or differ.
void agree_on_options(const Groups& groups, c10::Device device, const Options& options);

struct ShardResult {
  std::shared_ptr<ShardingContext> context;
  int64_t model;
  std::string fallback;  // Why the transport "auto" did not take its first choice, if it did not.
};

// Collective. Shards the parameters of `tensors` in place, from rank 0's values, by options that
// the ranks have agreed on. The names are those of the module tree.
//
// With `model`, this regroups an earlier result after its parameters have changed. Those that are
// sharded already keep their values, and those that another model has taken stay with it.
ShardResult shard_model(const Groups& groups, ModelSpec tensors, const Options& options,
                        std::optional<int64_t> model = std::nullopt);
ShardResult shard_model(ShardingContext& context, ModelSpec tensors, const Options& options,
                        std::optional<int64_t> model = std::nullopt);

// False if all of a model's `parameters` are in their units, or if its job has failed.
bool needs_regrouping(c10::ArrayRef<at::Tensor> parameters);

// Collective. A sharded copy of rank 0's `tensor`, gathered alone and only while an op reads it.
at::Tensor shard_alone(const Groups& groups, const at::Tensor& tensor,
                       const std::optional<ChunkShardingSpec>& spec = {});
at::Tensor shard_alone(ShardingContext& context, const at::Tensor& tensor,
                       const std::optional<ChunkShardingSpec>& spec = {});

}  // namespace lazyshard
