#include "csrc/control/exchange.h"

namespace lazyshard {

std::vector<int64_t> packed_offsets(std::span<const int64_t> sizes) {
  std::vector<int64_t> offsets(sizes.size() + 1);
  int64_t& end = offsets.back();
  for (const bool packed : {true, false}) {
    for (size_t index = 0; index < sizes.size(); ++index) {
      if ((sizes[index] < kPackBelow) == packed) {
        offsets[index] = end;
        end += round_up(sizes[index], kPackAlignment);
      }
    }
  }
  return offsets;
}

std::byte* Exchange::scratch(int64_t size) {
  keep(channel_.pool_.take(size));
  return span_of(memory_->back()).data;
}

void Exchange::send(int peer, int tag, Span bytes) { post(peer, tag, bytes, true); }

void Exchange::receive(int peer, int tag, Span bytes) { post(peer, tag, bytes, false); }

void Exchange::send(int peer, int tag, std::span<const Span> parts, Parts layout) {
  post(peer, tag, parts, layout, true);
}

void Exchange::receive(int peer, int tag, std::span<const Span> parts, Parts layout) {
  post(peer, tag, parts, layout, false);
}

void Exchange::post(int peer, int tag, Span bytes, bool sending) {
  if (bytes.size == 0) {
    return;
  }
  channel_.control_messages_ += sending && tag == tags::kAgreement ? 1 : 0;
  Link& link = channel_.link_;
  posted_.push_back(
      {sending ? link.send(peer, tag, bytes, memory_) : link.receive(peer, tag, bytes, memory_),
       peer});
  if (posted_.back().operation->state == Operation::State::kFailed) {
    channel_.watchdog().fail_for_loss_of(channel_.global_rank(peer));
  }
}

void Exchange::post(int peer, int tag, std::span<const Span> parts, Parts layout, bool sending) {
  std::vector<Span> short_parts;
  Span packed;
  for (const Span part : parts) {
    if (part.size >= kPackBelow) {
      post(peer, tag, part, sending);
    } else if (part.size > 0) {
      short_parts.push_back(part);
      packed.size = round_up(packed.size, kPackAlignment) + part.size;
    }
  }
  if (short_parts.empty()) {
    return;
  }
  if (layout == Parts::kPacked || short_parts.size() == 1) {
    post(peer, tag, {short_parts.front().data, packed.size}, sending);
    return;
  }
  packed.data = scratch(packed.size);
  auto repack = [parts = std::move(short_parts), next = packed.data, sending]() mutable {
    for (const Span part : parts) {
      copy_bytes(sending ? next : part.data, {sending ? part.data : next, part.size}, at::kCPU);
      next += round_up(part.size, kPackAlignment);
    }
  };
  if (sending) {
    repack();
  } else {
    then(std::move(repack));
  }
  post(peer, tag, packed, sending);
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
