#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <lazyshard/options.h>

#include "csrc/control/groups.h"
#include "csrc/runtime/setup/model_spec.h"

// From the arguments of ops to the engine's types.

namespace lazyshard {

using Names = std::vector<std::string>;

// The keyword arguments that stand for Options.
constexpr std::string_view kOptionsSchema =
    "str transport='auto', int? max_gathered_bytes=None, str strategy='full_shard', "
    "ScalarType? param_dtype=None, ScalarType? reduce_dtype=None, bool cpu_offload=False, "
    "Device? device=None, Dict(str, (int, str[]))? specs=None, int? timeout_ms=None";

// A boxed call's arguments by name. It takes them off the stack.
class Arguments {
 public:
  Arguments(const c10::OperatorHandle& op, torch::jit::Stack& stack);

  const c10::IValue& operator[](std::string_view name) const;
  Options options() const;
  // A list of tensors, with the list of their names.
  std::vector<NamedTensor> named(std::string_view tensors, std::string_view names) const;

 private:
  const c10::FunctionSchema& schema_;
  torch::jit::Stack values_;
};

// An empty name is a world of one.
Group group_named(const std::string& name);

// This rank's row, then its column: each group's name and its global ranks.
using GroupNames = std::tuple<std::string, std::vector<int64_t>, std::string, std::vector<int64_t>>;
Groups groups_named(const GroupNames& names);

// By default the dimension is 0, and the placements are the ranks of the row.
std::optional<ChunkShardingSpec> spec_from(std::optional<int64_t> dim,
                                           std::optional<Names> placements, const Groups& groups);

}  // namespace lazyshard
