#include "csrc/control/mesh.h"

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "csrc/control/agreement.h"
#include "csrc/control/groups.h"
#include "csrc/control/rendezvous.h"
#include "csrc/control/work_transfer.h"
#include "csrc/device/no_dispatch_guard.h"
#include "csrc/process/descriptor_limit.h"

namespace lazyshard {
namespace {

// Two for each peer, the link's and the host communicator's, and a few for their threads.
constexpr int descriptors_for(int ranks) { return 2 * ranks + 16; }

StorePtr part_of_store(const StorePtr& store, const std::string& name) {
  return c10::make_intrusive<c10d::PrefixStore>(name, store);
}

Channel open_channel(const MeshDimension& ranks, const StorePtr& store, Watchdog& watchdog) {
  const auto timeout = ranks.group ? timeout_of(*ranks.group) : kProcessGroupDefaultTimeout;
  std::vector<Descriptor> sockets;
  if (store) {
    allow_more_descriptors(descriptors_for(ranks.size()));
    sockets =
        connect_ranks(*part_of_store(store, "link"), ranks.rank(), ranks.global_ranks, timeout);
  }
  return {std::move(sockets), ranks.rank(), ranks.global_ranks, timeout, watchdog};
}

}  // namespace

struct Mesh::Handles {
  Handles(const MeshDimension& ranks, c10::Device device) : group(ranks.group) {
    if (ranks.size() > 1) {
      const NoDispatchGuard hidden;
      Offers::quiet_all();
      name = fresh_name(*ranks.group, device);
      store = part_of_store(ranks.group->getStore(), name);
    }
  }

  const WeakGroup group;
  std::string name;
  StorePtr store;  // Null if this rank is alone.
  CommunicatorPtr on_host;
};

Mesh::Dimension::Dimension(const MeshDimension& ranks, c10::Device device, Watchdog& watchdog)
    : handles(std::make_unique<Handles>(ranks, device)),
      channel(open_channel(ranks, handles->store, watchdog)) {
  watchdog.watch(channel);
}

Mesh::Mesh(const Groups& groups, c10::Device device, WriteLog& log)
    : log_(log),
      watchdog_(groups.global_rank(), order_, teardown_),
      row_(groups.shard_dim, device, watchdog_),
      column_(groups.replicate_dim, device, watchdog_) {}

Mesh::~Mesh() {
  close();
  if (closed_broken_.value_or(false)) {
    // gloo's worker may be in a collective that will never end, and its destructor would wait.
    for (const Dimension* dimension : {&row_, &column_}) {
      if (const CommunicatorPtr& on_host = dimension->handles->on_host) {
        on_host->abandon();
      }
    }
  }
}

bool Mesh::is_within(std::vector<int> ranks) {
  std::ranges::sort(ranks);
  return std::ranges::all_of(channels(), [&](const Channel* channel) {
    return std::ranges::all_of(channel->peers(), [&](int peer) {
      return std::ranges::binary_search(ranks, channel->global_rank(peer));
    });
  });
}

void Mesh::start() {
  for (Channel* channel : channels()) {
    channel->start();
  }
}

void Mesh::close() {
  if (size() > 1 && !closed_broken_) {
    closed_broken_ = watchdog_.failed();
    watchdog_.leave();
    for (Channel* channel : channels()) {
      channel->close();
    }
    teardown_.close(has_shaken_hands_);
  }
  offers_.close();
}

CommunicatorPtr Mesh::communicator(const Channel& channel, c10::Device device) {
  const Handles& handles = *dimension_of(channel).handles;
  if (!handles.store) {
    return {};
  }
  const GroupPtr group = handles.group.lock();
  TORCH_CHECK(group, "lazyshard: tensors cannot move to ", device,
              " once their process group is destroyed.");
  Offers::quiet_all();
  CommunicatorPtr communicator =
      private_communicator(*group, device, c10::str(handles.name, "/", device.type()));
  teardown_.add(communicator);
  return communicator;
}

CommunicatorPtr Mesh::host_communicator(const Channel& channel) {
  Handles& handles = *dimension_of(channel).handles;
  if (handles.store && !handles.on_host) {
    // gloo would wait for a rank that has failed.
    lazyshard::first_text(dimension_of(channel).channel, "");
    handles.on_host = std::make_shared<Communicator>(
        private_gloo(part_of_store(handles.store, "host"), channel.rank(), channel.size(),
                     channel.timeout()),
        at::kCPU);
  }
  return handles.on_host;
}

void Mesh::reach_barrier(std::string_view topic, int64_t epoch) {
  watchdog_.set_position(topic, epoch);
  order_.reach_fence(topic);
  offers_.reach_barrier();
  write_offers_.reach_barrier(topic);
}

void Mesh::pass_barrier() {
  order_.pass_fence();
  offers_.pass_barrier();
  write_offers_.pass_barrier();
}

FenceVote Mesh::vote(std::string_view topic, uint64_t digest, FenceVote mine) {
  FenceVote all = lazyshard::vote(shard_dim(), log_, topic, digest, std::move(mine));
  if (is_replicated()) {
    all.flags = lazyshard::vote(replicate_dim(), log_, topic, digest, {std::move(all.flags)}).flags;
  }
  return all;
}

void Mesh::broadcast(Span bytes, std::string_view doing) {
  for (Channel* channel : channels()) {
    lazyshard::broadcast(*channel, bytes, doing);
  }
}

std::string Mesh::first_text(const std::string& text) {
  return lazyshard::first_text(replicate_dim(), lazyshard::first_text(shard_dim(), text));
}

std::vector<int64_t> Mesh::all_ranks() {
  const Channel& row = shard_dim();
  std::vector<int64_t> ranks(size());
  for (int place = 0; place < row.size(); ++place) {
    ranks[replicate_dim().rank() * row.size() + place] = row.global_rank(place);
  }
  all_reduce<int64_t>(replicate_dim(), ranks, std::plus(), "for the other rows' ranks");
  return ranks;
}

at::Tensor Mesh::sum(at::Tensor tensor) {
  std::vector<at::Tensor> tensors{std::move(tensor)};
  for (Channel* channel : channels()) {
    if (const CommunicatorPtr communicator = host_communicator(*channel)) {
      WorkTransfer transfer(communicator->launch([&](c10d::Backend& backend) {
        return backend.allreduce(tensors, {.timeout = kNoTimeout});
      }));
      channel->await(transfer, "for the other ranks' gradients");
    }
  }
  return tensors[0];
}

std::string Mesh::first_difference(const std::vector<std::string>& lines,
                                   const Describe& describe) {
  std::string difference;
  for (Channel* channel : channels()) {
    if (channel->size() > 1 && difference.empty()) {
      difference = lazyshard::first_difference(*channel, lines, [&](auto& first, auto& mine) {
        return describe(first, channel->global_rank(0), mine);
      });
      Channel& crossing = channel == &shard_dim() ? replicate_dim() : shard_dim();
      difference = lazyshard::first_text(crossing, difference);
    }
  }
  return difference;
}

}  // namespace lazyshard
