#include "csrc/control/exchange.h"

namespace lazyshard {

std::byte* Exchange::scratch(int64_t size) {
  keep(channel_.pool_.take(size));
  return span_of(memory_->back()).data;
}

void Exchange::post(int peer, Tag tag, std::span<const Span> parts, bool sending) {
  Pieces bytes(parts);
  if (bytes.size() == 0) {
    return;
  }
  channel_.control_messages_ += sending && tag == tags::kAgreement ? 1 : 0;
  const auto start = sending ? &Link::send : &Link::receive;
  posted_.push_back({(channel_.link_.*start)(peer, tag, std::move(bytes), memory_), peer});
  if (posted_.back().operation->state == Operation::State::kFailed) {
    channel_.watchdog().fail_for_loss_of(channel_.global_rank(peer));
  }
}

void Exchange::cancel() {
  for (const auto& [operation, peer] : std::exchange(posted_, {})) {
    channel_.link_.cancel(peer, operation);
  }
}

bool Exchange::poll() {
  const auto deadline = std::chrono::steady_clock::now() + kTick;
  for (; done_ < posted_.size(); ++done_) {
    const auto& [operation, peer] = posted_[done_];
    const Operation::State state = channel_.link_.wait(*operation, deadline);
    if (state == Operation::State::kFailed) {
      channel_.watchdog().fail_for_loss_of(channel_.global_rank(peer));
    }
    if (state == Operation::State::kPending) {
      return false;
    }
  }
  for (const auto& step : std::exchange(steps_, {})) {
    step();
  }
  memory_->clear();
  return true;
}

}  // namespace lazyshard
