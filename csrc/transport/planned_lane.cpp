#include "csrc/transport/planned_lane.h"

namespace lazyshard {
namespace {

// Offers cost no memory, so they run this far ahead and a peer seldom waits for one. Any that go
// unused are drained at the fence.
constexpr int kOfferAhead = 8;

// A nudge is harmless where it only draws an offer. Elsewhere it takes the slot from a rank that is
// merely late.
constexpr int kTicksBeforeNudge = 2;
constexpr int kTicksBeforeCostlyNudge = 100;

constexpr std::string_view kGathering = "for a planned gather";

}  // namespace

void PlannedLane::start(int64_t epoch, std::vector<Slot> slots) {
  const std::lock_guard lock(mutex_);
  epoch_ = epoch;
  slots_ = std::move(slots);
  taken_.assign(slots_.size(), false);
  joined_ = 0;
  nudged_through_ = -1;
  mark_ready();
  if (early_nudge_.type == Message::Type::kNudge && early_nudge_.epoch == epoch) {
    join_through(early_nudge_.number);
  }
}

void PlannedLane::mark_ready() {
  ready_.clear();
  for (const Slot& slot : slots_) {
    if (const c10::Device device = slot.parcel->device(); !ready_.contains(device)) {
      ready_.emplace(device, mark_stream(device));
    }
  }
}

TransferPtr PlannedLane::discard(int slot) {
  const auto [parcel, collectives] = slots_[slot];
  // The training stream may be behind a collective that waits for the very peer that asks for this.
  const OnSideStream on_side(Side::kService, parcel->device(), ready_.at(parcel->device()));
  // A broadcast sends from the buffer, so the next gather must not write to it meanwhile.
  const auto broadcasts = [](const Parcel::Member& member) {
    return !member.shard->layout.is_in_rank_order();
  };
  if (!collectives->separates_offers() && std::ranges::any_of(parcel->members, broadcasts)) {
    taken_[slot] = true;
    return collectives->gather(*parcel, slot, allocate_bytes(parcel->bytes, parcel->device()));
  }
  if (!waste_.defined() || waste_.numel() < parcel->bytes || waste_.device() != parcel->device()) {
    waste_ = allocate_bytes(parcel->bytes, parcel->device());
  }
  taken_[slot] = true;
  return collectives->gather(*parcel, slot, waste_);
}

void PlannedLane::join_before(int64_t end) {
  for (; joined_ < std::min(end, std::ssize(slots_)); ++joined_) {
    const auto [parcel, collectives] = slots_[joined_];
    if (collectives->separates_offers()) {
      offers_.push_back(collectives->offer(*parcel, joined_));
    } else {
      discarded_.push_back(discard(joined_));
    }
  }
}

void PlannedLane::join_through(int64_t slot) {
  join_before(slot + 1);
  while (joined_ < std::min(slot + kOfferAhead, std::ssize(slots_)) &&
         slots_[joined_].collectives->separates_offers()) {
    join_before(joined_ + 1);
  }
}

TransferPtr PlannedLane::claim(int slot, const at::Tensor& buffer) {
  channel_.check();
  const std::lock_guard lock(mutex_);
  if (taken_[slot]) {
    return nullptr;
  }
  const auto [parcel, collectives] = slots_[slot];
  if (!collectives->separates_offers()) {
    join_before(slot);
  }
  TransferPtr transfer = collectives->gather(*parcel, slot, buffer);
  joined_ += collectives->separates_offers() ? 0 : 1;
  taken_[slot] = true;
  join_through(slot);
  return transfer;
}

void PlannedLane::nudge(int slot) {
  const std::lock_guard lock(mutex_);
  if (slot > nudged_through_) {
    nudged_through_ = slot;
    channel_.post_to_all({Message::Type::kNudge, epoch_, slot});
  }
}

void PlannedLane::await(Transfer& transfer, int slot) {
  const bool costly = !slots_[slot].collectives->separates_offers() && nudged_through_ < 0;
  int patience = costly ? kTicksBeforeCostlyNudge : kTicksBeforeNudge;
  channel_.await(transfer, kGathering, [&] {
    if (--patience == 0) {
      nudge(slot);
    }
  });
}

void PlannedLane::handle_nudge(const Message& nudge) {
  const std::lock_guard lock(mutex_);
  if (nudge.number < 0 || nudge.number >= tags::kFirstReply) {
    return;
  }
  if (nudge.epoch == epoch_) {
    join_through(nudge.number);
  } else if (nudge.epoch > epoch_ && std::pair(nudge.epoch, nudge.number) >
                                         std::pair(early_nudge_.epoch, early_nudge_.number)) {
    early_nudge_ = nudge;
  }
}

int64_t PlannedLane::reach() {
  const std::lock_guard lock(mutex_);
  return joined_;
}

void PlannedLane::finish(int64_t reach) {
  {
    const std::lock_guard lock(mutex_);
    join_before(reach);
    slots_.resize(joined_);  // A nudge that is still on its way now finds nothing to do.
  }
  for (int slot = 0; slot < joined_; ++slot) {
    if (!taken_[slot]) {
      channel_.await(*discard(slot), kGathering);
    }
  }
  for (auto* transfers : {&offers_, &discarded_}) {
    for (const TransferPtr& transfer : std::exchange(*transfers, {})) {
      channel_.await(*transfer, kGathering);
    }
  }
  waste_.reset();
}

void PlannedLane::pause(int64_t reach) {
  std::unique_lock lock(mutex_);
  join_before(reach);
  const std::vector<TransferPtr> transfers = std::exchange(discarded_, {});
  lock.unlock();
  for (const TransferPtr& transfer : transfers) {
    channel_.await(*transfer, kGathering);
  }
}

void PlannedLane::resume() {
  const std::lock_guard lock(mutex_);
  mark_ready();
}

}  // namespace lazyshard
