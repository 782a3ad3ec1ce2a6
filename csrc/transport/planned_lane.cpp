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
  if (early_nudge_.type == Message::Type::kNudge && early_nudge_.epoch == epoch) {
    join_through(early_nudge_.number);
  }
}

TransferPtr PlannedLane::discard(int slot) {
  const auto [parcel, collectives] = slots_[slot];
  if (!waste_.defined() || waste_.numel() < parcel->bytes || waste_.device() != parcel->device()) {
    waste_ = allocate_bytes(parcel->bytes, parcel->device());
  }
  taken_[slot] = true;
  return collectives->gather(*parcel, slot, waste_);
}

void PlannedLane::join_before(int64_t end) {
  for (; joined_ < std::min(end, std::ssize(slots_)); ++joined_) {
    const auto [parcel, collectives] = slots_[joined_];
    unclaimed_.push_back(collectives->separates_offers() ? collectives->offer(*parcel, joined_)
                                                         : discard(joined_));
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
    ++joined_;
  }
  taken_[slot] = true;
  TransferPtr transfer = collectives->gather(*parcel, slot, buffer);
  join_through(slot);
  return transfer;
}

void PlannedLane::nudge(int slot) {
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
  for (const TransferPtr& transfer : std::exchange(unclaimed_, {})) {
    channel_.await(*transfer, kGathering);
  }
  waste_.reset();
}

}  // namespace lazyshard
