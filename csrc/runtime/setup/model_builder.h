#pragma once

#include "csrc/runtime/setup/model.h"
#include "csrc/runtime/setup/model_spec.h"

namespace lazyshard {

// Collective, between fences. Shards the spec's parameters in place, as the units of `model`.
// Returns why the transport "auto" did not take its first choice, if it did not.
std::string build_model(ShardingContext& context, const ModelSpec& spec, Model& model);

}  // namespace lazyshard
