#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "csrc/control/communicator.h"

// What the engine takes from c10d's process groups.

namespace lazyshard {

// So long that gloo's own timeout never fires.
constexpr std::chrono::hours kNoTimeout{24 * 365};

// This rank's row or column.
struct MeshDimension {
  // Without a group, this rank alone. Without `ranks`, the backend is asked for them.
  explicit MeshDimension(GroupPtr group = {}, std::vector<int> ranks = {});

  int rank() const { return group ? group->getRank() : 0; }
  int size() const { return group ? group->getSize() : 1; }
  int global_rank() const { return global_ranks[rank()]; }

  GroupPtr group;
  std::vector<int> global_ranks;
};

// See Note [Shards and replicas].
struct Groups {
  explicit Groups(MeshDimension shard_dim = MeshDimension(),
                  MeshDimension replicate_dim = MeshDimension());

  int global_rank() const { return shard_dim.global_rank(); }

  MeshDimension shard_dim;
  MeshDimension replicate_dim;
};

// A process group of CPU ranks that meet through `store`. Without `global_ranks` it is the whole
// job.
GroupPtr make_gloo_group(const StorePtr& store, int rank, int size,
                         const std::vector<int>& global_ranks = {});

// Collective. A name that nothing in the group's store has had, even in an earlier run of the job.
std::string fresh_name(c10d::ProcessGroup& group, c10::Device device);

// Collective. A gloo backend that belongs to no process group, so that it shares no order with the
// user's collectives and outlives destroy_process_group().
BackendPtr private_gloo(const StorePtr& store, int rank, int size,
                        std::chrono::milliseconds timeout);

// Collective. A communicator of the group's own backend for `device`, with an order of its own.
// It needs a `name` of its own too: symmetric memory finds a group's communicator by that.
CommunicatorPtr private_communicator(c10d::ProcessGroup& group, c10::Device device,
                                     const std::string& name);

// The numbers that the group's ranks have in the whole job.
std::vector<int> global_ranks_of(c10d::ProcessGroup& group);

std::chrono::milliseconds timeout_of(c10d::ProcessGroup& group);

}  // namespace lazyshard
