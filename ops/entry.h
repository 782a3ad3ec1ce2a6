#pragma once

#include <lazyshard/lazyshard.h>

#include "csrc/runtime/sharding.h"

// What the C++ functions and the torch.ops share.

namespace lazyshard {

// Takes the tensors of `manifest`, named as in the module tree, and fills in the rest from
// `options`.
ShardResult shard_named(Manifest manifest, const Groups& groups, const Options& options,
                        std::optional<int64_t> model);

using Names = std::vector<std::string>;

// An empty name is a world of one.
Group group_named(const std::string& name);

std::vector<NamedTensor> zip_names(const Names& names, at::TensorList tensors);

// Throws unless `tensor` is sharded.
ShardedStorage& sharded_storage(const at::Tensor& tensor, const char* function);

}  // namespace lazyshard
