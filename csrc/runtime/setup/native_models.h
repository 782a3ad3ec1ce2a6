#pragma once

#include "csrc/runtime/setup/sharding.h"

// Models that were sharded without the Python package, whose hooks would watch their module trees.
//
// torch::load, Module::to and set_data give a parameter new, plain data, and its gradient would
// then go unaveraged. So the next backward shards it again, as the first call did.

namespace lazyshard {

// Collective. Checks the options, shards the model, and remembers it without keeping it alive.
void shard_natively(const Group& group, ModelSpec tensors, const Options& options);

// Makes them plain for good.
void unshard_natively(c10::ArrayRef<at::Tensor> parameters);

struct NativeParameter {
  std::string name;
  std::optional<c10::ScalarType> param_dtype;
};
// What is known of a parameter of such a model, whether it is sharded at the moment or not.
std::optional<NativeParameter> find_native_parameter(const at::Tensor& tensor);

// Collective if there are any. Shards again the models whose parameters have had their data
// replaced. Call it before each backward. It throws inside a summon.
void regroup_native_models();

}  // namespace lazyshard
