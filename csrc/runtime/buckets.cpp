#include "csrc/runtime/buckets.h"

#include <ATen/ops/empty.h>

#include "csrc/transport/exchange.h"

namespace lazyshard {
namespace {

// Buckets in flight hold their dense gradients, so a bucket is a small share of the model.
// For a small model that would be mostly latency, so there it is a larger share.
int64_t range_bytes(int64_t total) {
  constexpr int64_t kWorthwhile = int64_t{512} << 10U;
  constexpr int64_t kSmallest = int64_t{64} << 10U;
  return std::max(total / 48, std::clamp(total / 16, kSmallest, kWorthwhile));
}

constexpr int kPatienceTicks = 200;

}  // namespace

Buckets::Buckets(Channel& channel, std::span<Gradient* const> gradients) : channel_(channel) {
  int64_t total = 0;
  for (const Gradient* gradient : gradients) {
    total += gradient->parameter->chunk_bytes();
  }
  int64_t room = 0;  // For one rank's ranges.
  const Gradient* previous = nullptr;
  for (Gradient* gradient : gradients) {
    const Shard& shard = *gradient->parameter;
    const int64_t limit = std::min(range_bytes(total),
                                   gradient->collectives->max_reduction_bytes() / channel.size()) /
                          kPackAlignment * kPackAlignment;
    const bool alike = previous != nullptr && previous->collectives == gradient->collectives &&
                       previous->parameter->dtype == shard.dtype;
    // A bucket that waits for the next large gradient would hold up this one's tail.
    if (!alike || shard.chunk_bytes() > room) {
      room = 0;
    }
    for (int64_t begin = 0; begin < shard.layout.chunk();) {
      if (room == 0) {
        buckets_.emplace_back();
        room = limit;
      }
      const int64_t length = std::min(shard.layout.chunk() - begin, room / shard.itemsize);
      buckets_.back().push_back({gradient, begin, length});
      room -= round_up(length * shard.itemsize, kPackAlignment);
      begin += length;
    }
    previous = gradient;
  }
}

void Buckets::start_ready() {
  const auto awaited = [](const Range& range) { return range.gradient->awaited; };
  while (next_ < buckets_.size() && std::ranges::none_of(buckets_[next_], awaited)) {
    while (in_flight_.size() == Collectives::kReductionsInFlight) {
      channel_.check();
      if (in_flight_.front()->poll()) {
        in_flight_.pop_front();
        waited_ticks_ = 0;
      } else if (++waited_ticks_ > kPatienceTicks) {
        return;
      }
    }
    start_next();
  }
}

void Buckets::finish() {
  while (next_ < buckets_.size() || !in_flight_.empty()) {
    if (next_ < buckets_.size() && in_flight_.size() < Collectives::kReductionsInFlight) {
      start_next();
    } else {
      channel_.await(*in_flight_.front(), "for the other ranks' gradients");
      in_flight_.pop_front();
    }
  }
}

void Buckets::start_next() {
  const std::vector<Range>& bucket = buckets_[next_++];
  std::vector<Piece> pieces;
  for (const auto& [gradient, begin, length] : bucket) {
    const Shard& shard = *gradient->parameter;
    if (!gradient->out.defined()) {
      gradient->out = at::empty({shard.layout.length(channel_.rank())},
                                at::TensorOptions(shard.device).dtype(shard.dtype));
    }
    gradient->started = true;
    pieces.push_back(
        {gradient->dense, gradient->out, shard.layout, begin, length, gradient->accumulate});
    if (begin + length == shard.layout.chunk()) {
      gradient->dense.reset();
      gradient->accumulate = true;
    }
  }
  const Gradient& first = *bucket.front().gradient;
  ++first.parameter->counters->reductions;
  in_flight_.push_back(first.collectives->reduce(std::move(pieces)));
}

}  // namespace lazyshard
