#pragma once

#include "csrc/control/mesh.h"
#include "csrc/runtime/setup/model_spec.h"

namespace lazyshard {

// Collective. Raises the same error on every rank if any has a `problem`, or `lines` that differ
// from the first rank's. A line is a name and its facts, with tabs between.
void check_alike(Mesh& mesh, const std::string& problem, const std::vector<std::string>& lines);

// Collective. The same, where the problem is a ValueError from `check`, which returns the lines.
void check_alike(Mesh& mesh, c10::function_ref<std::vector<std::string>()> check);

// Throws a ValueError if this rank cannot shard `spec`. Returns what every rank must have alike.
std::vector<std::string> check_spec(const ShardingContext& context, const ModelSpec& spec);

}  // namespace lazyshard
