#pragma once

#include <lazyshard/options.h>

#include "csrc/control/groups.h"
#include "csrc/runtime/setup/model_spec.h"

// What the options of shard() mean. Nothing here involves another rank, and a mistake is a
// ValueError.

namespace lazyshard {

// Checks what can be checked without the model. Returns the strategy's usual name.
std::string check_options(const Options& options, bool has_replicas);

// The options that every rank must pass alike, for check_alike.
std::vector<std::string> option_lines(const Options& options, const std::string& strategy);

// The mesh that a strategy makes of the user's groups.
Groups mesh_for(const std::string& strategy, const Groups& groups);

// With its index, as a tensor's has.
c10::Device resolve_device(c10::Device device);

// Where this rank stands among the global ranks of a mesh, which go row by row.
struct MeshRanks {
  std::vector<int64_t> all;
  int row_size;
  int own;
};

struct ResolvedSpec {
  ChunkSpec chunks;
  std::optional<c10::Device> device;  // This rank's, if the placements name any.
};
// `what` names the tensor.
ResolvedSpec resolve_spec(const ChunkShardingSpec& spec, const MeshRanks& ranks,
                          const std::string& what);

// Fills in `spec` from options that have been checked. If this `regroups` a model, that may have
// moved or lost parameters since, so specs need not fit it.
void apply_options(ModelSpec& spec, const Options& options, const MeshRanks& ranks, bool regroups);

}  // namespace lazyshard
