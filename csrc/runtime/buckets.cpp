#include "csrc/runtime/buckets.h"

#include "csrc/runtime/activity.h"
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

at::Tensor zeros_for(const Gradient& gradient, int64_t count) {
  const Shard& shard = *gradient.parameter;
  const OnSideStream as_the_averager(Side::kUnpack, shard.device, nullptr);
  return allocate_elements(count, gradient.dtype, shard.device, shard.offloaded).zero_();
}

std::string_view label_of(const Shard& shard) {
  return shard.unit != nullptr ? shard.unit->name : shard.name;
}

}  // namespace

Buckets::Buckets(Team& team, std::span<Gradient* const> gradients)
    : team_(team), channel_(team.channel()) {
  int64_t total = 0;
  for (const Gradient* gradient : gradients) {
    total += gradient->parameter->chunk_bytes();
  }
  int64_t room = 0;  // For one rank's ranges.
  const Gradient* previous = nullptr;
  for (Gradient* gradient : gradients) {
    const Shard& shard = *gradient->parameter;
    const int64_t limit =
        std::min(range_bytes(total), gradient->collectives->max_reduction_bytes() / team.size()) /
        kPackAlignment * kPackAlignment;
    const bool alike = previous != nullptr && previous->collectives == gradient->collectives &&
                       previous->sent_as() == gradient->sent_as() &&
                       previous->parameter->offloaded == shard.offloaded && !previous->then;
    const int64_t itemsize = size_of(gradient->sent_as());
    // A bucket that waits for the next large gradient would hold up this one's tail.
    if (!alike || shard.layout.chunk() * itemsize > room) {
      room = 0;
    }
    for (int64_t begin = 0; begin < shard.layout.chunk();) {
      if (room == 0) {
        buckets_.emplace_back();
        room = limit;
      }
      const int64_t length = std::min(shard.layout.chunk() - begin, room / itemsize);
      buckets_.back().push_back({gradient, begin, length});
      room -= round_up(length * itemsize, kPackAlignment);
      begin += length;
    }
    previous = gradient;
  }
}

void Buckets::start_ready() {
  while (next_ < buckets_.size()) {
    const std::vector<Range>& bucket = buckets_[next_];
    while (arrived_ < bucket.size() && !bucket[arrived_].gradient->awaited) {
      ++arrived_;
    }
    if (arrived_ < bucket.size() || !start_next(Patience::kLimited)) {
      return;
    }
  }
}

void Buckets::finish() {
  while (next_ < buckets_.size()) {
    start_next(Patience::kUnlimited);
  }
  land(0, 0, Patience::kUnlimited);
}

bool Buckets::wait_for(const Flight& flight, Patience patience) {
  const Shard& first = *flight.bucket->front().gradient->parameter;
  const Activity waiting("wait for gradients of", label_of(first),
                         &first.counters->reduction_wait_ns);
  if (patience == Patience::kUnlimited) {
    channel_.await(*flight.transfer, "for the other ranks' gradients");
    return true;
  }
  for (channel_.check(); !channel_.poll(*flight.transfer); channel_.check()) {
    if (++waited_ticks_ > kPatienceTicks) {
      return false;
    }
  }
  waited_ticks_ = 0;
  return true;
}

// Waits until at most so many buckets are in each stage. False if its patience ran out.
bool Buckets::land(size_t reducing, size_t averaging, Patience patience) {
  while (reducing_.size() > reducing || averaging_.size() > averaging) {
    const bool second_stage =
        reducing_.size() <= reducing || averaging_.size() == Collectives::kReductionsInFlight;
    std::deque<Flight>& flights = second_stage ? averaging_ : reducing_;
    if (!wait_for(flights.front(), patience)) {
      return false;
    }
    if (const std::vector<Range>* bucket = flights.front().bucket;
        !second_stage && team_.mesh().is_replicated()) {
      averaging_.push_back({average_among_replicas(*bucket), bucket});
    }
    flights.pop_front();
  }
  return true;
}

bool Buckets::start_next(Patience patience) {
  if (due_) {
    land(0, 0, Patience::kUnlimited);
    std::exchange(due_, {})();
  }
  if (!land(Collectives::kReductionsInFlight - 1, Collectives::kReductionsInFlight, patience)) {
    return false;
  }
  const std::vector<Range>& bucket = buckets_[next_];
  reducing_.push_back({channel_.naming_losses([&] { return reduce(bucket); }), &bucket});
  ++next_;
  arrived_ = 0;
  for (const auto& [gradient, begin, length] : bucket) {
    gradient->started = true;
    if (begin + length == gradient->parameter->layout.chunk()) {
      gradient->dense.reset();
      gradient->accumulate = true;
      due_ = gradient->then;
    }
  }
  return true;
}

// If it runs out of memory, it can be called again.
TransferPtr Buckets::reduce(const std::vector<Range>& bucket) {
  const Gradient& first = *bucket.front().gradient;
  const Activity reducing("reduce", label_of(*first.parameter));
  std::vector<Piece> pieces;
  for (const auto& [gradient, begin, length] : bucket) {
    const Shard& shard = *gradient->parameter;
    if (!gradient->out.defined() && !given_up_) {
      gradient->out = allocate_elements(shard.layout.length(channel_.rank()), gradient->dtype,
                                        shard.device, shard.offloaded);
    }
    if (gradient->dense.defined() && shard.device.is_cpu()) {
      gradient->dense = gradient->dense.to(gradient->sent_as());
    }
    pieces.push_back({gradient->dense, gradient->out, gradient->sent_as(), shard.layout, begin,
                      length, gradient->accumulate});
  }
  ++first.parameter->counters->reductions;
  return first.collectives->reduce(std::move(pieces));
}

// What was there before is the same in every row, so averaging it again changes nothing, provided
// that it is not rounded on the way.
TransferPtr Buckets::average_among_replicas(const std::vector<Range>& bucket) {
  std::vector<at::Tensor> ranges;
  c10::ScalarType dtype = bucket.front().gradient->sent_as();
  for (const auto& [gradient, begin, length] : bucket) {
    const Shard& shard = *gradient->parameter;
    const int64_t own =
        std::clamp<int64_t>(shard.layout.length(channel_.rank()) - begin, 0, length);
    ranges.push_back(gradient->out.defined() ? gradient->out.slice(0, begin, begin + own)
                                             : zeros_for(*gradient, own));
    dtype = gradient->adds_to_earlier ? c10::promoteTypes(dtype, gradient->dtype) : dtype;
  }
  ReplicaAverager& averager = team_.transports().averager(ranges.front().device());
  return averager.average(std::move(ranges), dtype);
}

}  // namespace lazyshard
