#include "csrc/runtime/reduce/reducer.h"

#include "csrc/runtime/runtime.h"
#include "csrc/util/profiler_scope.h"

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
  return shard.gather.unit != nullptr ? shard.gather.unit->name : shard.name;
}

}  // namespace

Reducer::Reducer(Runtime& runtime, std::span<Gradient* const> gradients)
    : runtime_(runtime), channel_(runtime.channel) {
  int64_t total = 0;
  for (const Gradient* gradient : gradients) {
    total += gradient->parameter->chunk_bytes();
  }
  int64_t room = 0;  // For one rank's ranges.
  const Gradient* previous = nullptr;
  for (Gradient* gradient : gradients) {
    const Shard& shard = *gradient->parameter;
    const int64_t limit = std::min(range_bytes(total),
                                   gradient->transport->traits.max_bucket_bytes / channel_.size()) /
                          kPackAlignment * kPackAlignment;
    const bool alike = previous != nullptr && previous->transport == gradient->transport &&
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

void Reducer::start_ready() {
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

void Reducer::finish() {
  while (next_ < buckets_.size()) {
    start_next(Patience::kUnlimited);
  }
  wait(0, 0, Patience::kUnlimited);
}

bool Reducer::wait_for(const PendingBucket& pending, Patience patience) {
  const Shard& first = *pending.bucket->front().gradient->parameter;
  const ProfilerScope waiting("wait for gradients of", label_of(first),
                              &first.counters->reduction_wait_ns);
  if (patience == Patience::kUnlimited) {
    channel_.await(*pending.transfer, "for the other ranks' gradients");
    return true;
  }
  for (runtime_.watchdog.check(); !runtime_.watchdog.poll(*pending.transfer);
       runtime_.watchdog.check()) {
    if (++waited_ticks_ > kPatienceTicks) {
      return false;
    }
  }
  waited_ticks_ = 0;
  return true;
}

// Waits until at most so many buckets are in each stage. False if its patience ran out.
bool Reducer::wait(size_t reducing, size_t averaging, Patience patience) {
  while (reducing_.size() > reducing || averaging_.size() > averaging) {
    const bool second_stage =
        reducing_.size() <= reducing || averaging_.size() == Transport::kReductionsInFlight;
    std::deque<PendingBucket>& stage = second_stage ? averaging_ : reducing_;
    if (!wait_for(stage.front(), patience)) {
      return false;
    }
    if (const std::vector<Range>* bucket = stage.front().bucket;
        !second_stage && runtime_.mesh.is_replicated()) {
      averaging_.push_back({average_among_replicas(*bucket), bucket});
    }
    stage.pop_front();
  }
  return true;
}

bool Reducer::start_next(Patience patience) {
  if (due_) {
    wait(0, 0, Patience::kUnlimited);
    std::exchange(due_, {})();
  }
  if (!wait(Transport::kReductionsInFlight - 1, Transport::kReductionsInFlight, patience)) {
    return false;
  }
  const std::vector<Range>& bucket = buckets_[next_];
  reducing_.push_back({runtime_.watchdog.naming_losses([&] { return reduce(bucket); }), &bucket});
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
TransferPtr Reducer::reduce(const std::vector<Range>& bucket) {
  const Gradient& first = *bucket.front().gradient;
  const ProfilerScope reducing("reduce", label_of(*first.parameter));
  std::vector<GradSlice> slices;
  for (const auto& [gradient, begin, length] : bucket) {
    const Shard& shard = *gradient->parameter;
    if (!gradient->out.defined() && !given_up_) {
      gradient->out = allocate_elements(shard.layout.length(channel_.rank()), gradient->dtype,
                                        shard.device, shard.offloaded);
    }
    if (gradient->dense.defined() && shard.device.is_cpu()) {
      gradient->dense = gradient->dense.to(gradient->sent_as());
    }
    slices.push_back({gradient->dense, gradient->out, gradient->sent_as(), shard.layout, begin,
                      length, gradient->accumulate});
  }
  ++first.parameter->counters->reductions;
  return first.transport->reduce_scatter(std::move(slices));
}

// What was there before is the same in every row, so averaging it again changes nothing, provided
// that it is not rounded on the way.
TransferPtr Reducer::average_among_replicas(const std::vector<Range>& bucket) {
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
  ReplicaAverager*& averager = averagers_[ranges.front().device()];
  if (averager == nullptr) {
    const std::lock_guard held(runtime_.lock);
    averager = &runtime_.transports.averager(ranges.front().device());
  }
  return averager->average(std::move(ranges), dtype);
}

}  // namespace lazyshard
