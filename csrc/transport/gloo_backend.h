#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace lazyshard {

using BackendPtr = c10::intrusive_ptr<c10d::Backend>;
using GroupPtr = c10::intrusive_ptr<c10d::ProcessGroup>;
using WeakGroup = c10::weak_intrusive_ptr<c10d::ProcessGroup>;
using StorePtr = c10::intrusive_ptr<c10d::Store>;

// A process group of CPU ranks that meet through `store`.
GroupPtr make_gloo_group(const StorePtr& store, int rank, int size);

// Collective. A part of the group's store that nothing has used, even in an earlier run of the job.
StorePtr fresh_store(c10d::ProcessGroup& group, c10::Device device);

// Collective. A gloo context over the ranks of `group` that belongs to no process group, so that it
// shares no order with the user's collectives and outlives destroy_process_group(). It listens
// where any gloo group of the job does: on GLOO_SOCKET_IFNAME, or else the host name's address.
BackendPtr private_gloo(c10d::ProcessGroup& group, const StorePtr& store);

// Collective. A communicator of the group's own backend for `device`, with an order of its own.
BackendPtr private_backend(c10d::ProcessGroup& group, c10::Device device, const StorePtr& store);

// The numbers that the group's ranks have in the whole job.
std::vector<int> job_ranks_of(c10d::ProcessGroup& group);

std::chrono::milliseconds timeout_of(c10d::ProcessGroup& group);

}  // namespace lazyshard
