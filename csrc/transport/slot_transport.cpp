#include "csrc/transport/slot_transport.h"

namespace lazyshard {
namespace {

// Once a peer is known to have left the plan.
constexpr int kTicksBeforeLaterNudge = 3;

}  // namespace

// A gather that nudges the peers once it has been waited for too long.
class SlotTransport::Nudging final : public Transfer {
 public:
  Nudging(SlotTransport& transport, int slot, TransferPtr gather)
      : transport_(transport), slot_(slot), gather_(std::move(gather)) {}

  bool poll() override {
    if (gather_->poll()) {
      return true;
    }
    const bool is_first = transport_.nudged_through_ < 0;
    if (++ticks_ >= (is_first ? transport_.pace_.ticks_before_nudge : kTicksBeforeLaterNudge)) {
      transport_.nudge(slot_);
    }
    return false;
  }
  int awaited_rank() const override { return gather_->awaited_rank(); }

 private:
  SlotTransport& transport_;
  const int slot_;
  const TransferPtr gather_;
  int ticks_ = 0;
};

SlotTransport::SlotTransport(Traits traits, Pace pace, Channel& channel, int id)
    : Transport(traits), channel_(channel), pace_(pace), id_(id) {
  channel.subscribe(Message::Type::kNudge,
                    [this](int /*source*/, const Message& nudge) { handle_nudge(nudge); });
}

void SlotTransport::begin_epoch(int64_t epoch, std::span<const GatherLayout* const> plan) {
  const std::lock_guard lock(mutex_);
  epoch_ = epoch;
  plan_.assign(plan.begin(), plan.end());
  taken_.assign(plan_.size(), false);
  joined_ = 0;
  nudged_through_ = -1;
  on_new_plan();
  if (early_nudge_.first == epoch) {
    join_before(early_nudge_.second + pace_.join_ahead);
  }
}

void SlotTransport::join_before(int64_t end) {
  for (; joined_ < std::min(end, std::ssize(plan_)); ++joined_) {
    joins_.push_back(join(joined_));
  }
}

TransferPtr SlotTransport::gather(int slot, const at::Tensor& out) {
  channel_.watchdog().check();
  const std::lock_guard lock(mutex_);
  if (taken_[slot]) {
    return nullptr;
  }
  TransferPtr transfer = claim(slot, out);
  taken_[slot] = true;
  join_before(slot + pace_.join_ahead);
  return std::make_unique<Nudging>(*this, slot, std::move(transfer));
}

void SlotTransport::nudge(int slot) {
  const std::lock_guard lock(mutex_);
  if (slot > nudged_through_) {
    nudged_through_ = slot;
    channel_.post_to_all(
        {.type = Message::Type::kNudge, .epoch = epoch_, .number = slot, .words = {id_}});
  }
}

void SlotTransport::handle_nudge(const Message& nudge) {
  if (nudge.words != std::vector<int64_t>{id_} || nudge.number < 0 ||
      nudge.number >= tags::kFirstReply || channel_.watchdog().failed()) {
    return;
  }
  const std::lock_guard lock(mutex_);
  if (nudge.epoch == epoch_) {
    try {
      join_before(nudge.number + pace_.join_ahead);
    } catch (const c10::DistError&) {
      if (!channel_.watchdog().failed()) {  // Or it is no news, and reads may go on.
        throw;
      }
    }
  } else if (nudge.epoch > epoch_) {
    early_nudge_ = std::max(early_nudge_, std::pair(nudge.epoch, nudge.number));
  }
}

int SlotTransport::progress() {
  const std::lock_guard lock(mutex_);
  return joined_;
}

void SlotTransport::drain(int furthest) {
  {
    const std::lock_guard lock(mutex_);
    join_before(furthest);
    plan_.resize(joined_);  // A nudge that is still on its way now finds nothing to do.
  }
  for (int slot = 0; slot < joined_; ++slot) {
    if (!taken_[slot]) {
      channel_.await(*discard(slot), "for a planned gather");
    }
  }
  await_all(std::exchange(joins_, {}));
  waste_.reset();
}

void SlotTransport::await_all(const std::vector<TransferPtr>& transfers) {
  for (const TransferPtr& transfer : transfers) {
    channel_.await(*transfer, "for a planned gather");
  }
}

const at::Tensor& SlotTransport::waste_for(const GatherLayout& unit) {
  if (!waste_.defined() || waste_.numel() < unit.bytes) {
    waste_ = allocate_bytes(unit.bytes, unit.device());
  }
  return waste_;
}

}  // namespace lazyshard
