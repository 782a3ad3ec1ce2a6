#include "csrc/transport/mesh.h"

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "csrc/device/no_dispatch_guard.h"
#include "csrc/transport/agreement.h"

namespace lazyshard {
namespace {

StorePtr store_for(const GroupPtr& group, c10::Device device) {
  const NoDispatchGuard hidden;
  return group && group->getSize() > 1 ? fresh_store(*group, device) : StorePtr();
}

StorePtr part_of_store(const StorePtr& store, const std::string& name) {
  return c10::make_intrusive<c10d::PrefixStore>(name, store);
}

Channel open_channel(const GroupPtr& group, const StorePtr& store, const std::vector<int>& ranks,
                     CollectiveOrder& order) {
  if (!group) {
    return {{}, ranks.empty() ? std::vector{0} : ranks, kProcessGroupDefaultTimeout, order};
  }
  return {store ? private_gloo(*group, part_of_store(store, "channel")) : BackendPtr(),
          ranks.empty() ? job_ranks_of(*group) : ranks, timeout_of(*group), order};
}

}  // namespace

Mesh::Mesh(const Groups& groups, c10::Device device, Ledger& ledger)
    : ledger_(ledger),
      row_{WeakGroup(groups.within), store_for(groups.within, device)},
      column_{WeakGroup(groups.across), store_for(groups.across, device)},
      within_(open_channel(groups.within, row_.store, groups.within_ranks, order_)),
      across_(open_channel(groups.across, column_.store, groups.across_ranks, order_)) {
  within_.link(across_);
}

BackendPtr Mesh::communicator(const Channel& channel, c10::Device device, std::string_view use) {
  const Line& line = &channel == &within_ ? row_ : column_;
  if (!line.store) {
    return {};
  }
  const GroupPtr group = line.group.lock();
  TORCH_CHECK(group, "lazyshard: tensors cannot move to ", device,
              " once their process group is destroyed.");
  return private_backend(*group, device,
                         part_of_store(line.store, c10::str(device.type(), "/", use)));
}

void Mesh::reach_fence(std::string_view topic) {
  for (Channel* channel : channels()) {
    channel->set_position(topic, ledger_.epoch());
  }
  order_.reach_fence(topic);
}

Ballot Mesh::meet(std::string_view topic, uint64_t digest, Ballot mine) {
  Ballot all = lazyshard::meet(within_, ledger_, topic, digest, std::move(mine));
  if (is_replicated()) {
    all.flags =
        lazyshard::meet(across_, ledger_, topic, digest, {0, {}, std::move(all.flags)}).flags;
  }
  return all;
}

void Mesh::broadcast(Span bytes, std::string_view doing) {
  for (Channel* channel : channels()) {
    lazyshard::broadcast(*channel, bytes, doing);
  }
}

std::string Mesh::first_text(const std::string& text) {
  return lazyshard::first_text(across_, lazyshard::first_text(within_, text));
}

at::Tensor Mesh::sum(at::Tensor tensor) {
  for (Channel* channel : channels()) {
    tensor = channel->size() > 1 ? all_reduce_sum(*channel, std::move(tensor)) : tensor;
  }
  return tensor;
}

std::string Mesh::first_difference(const std::vector<std::string>& lines,
                                   const Describe& describe) {
  std::string difference;
  for (Channel* channel : channels()) {
    if (channel->size() > 1 && difference.empty()) {
      difference = lazyshard::first_difference(*channel, lines, [&](auto& first, auto& mine) {
        return describe(first, channel->job_rank(0), mine);
      });
      difference = lazyshard::first_text(channel == &within_ ? across_ : within_, difference);
    }
  }
  return difference;
}

void Mesh::close() {
  for (Channel* channel : channels()) {
    channel->close();
  }
}

}  // namespace lazyshard
