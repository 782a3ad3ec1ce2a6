#include "csrc/runtime/reduce/reducer.h"

#include "csrc/runtime/reduce/bucket_plan.h"
#include "csrc/runtime/reduce/row_gradients.h"
#include "csrc/runtime/runtime.h"
#include "csrc/transport/bucket_sizes.h"
#include "csrc/util/profiler_scope.h"

namespace lazyshard {
namespace {

constexpr int kPatienceTicks = 200;

at::Tensor zeros_for(const Gradient& gradient, int64_t count) {
  const Shard& shard = *gradient.parameter;
  return allocate_elements(count, gradient.dtype, shard.device, shard.offloaded).zero_();
}

std::string_view label_of(const Shard& shard) {
  return shard.gather.unit != nullptr ? shard.gather.unit->name : shard.name;
}

}  // namespace

Reducer::Reducer(Runtime& runtime, std::span<Gradient* const> all)
    : runtime_(runtime), channel_(runtime.channel) {
  std::vector<Gradient*> in_order;
  for (Gradient* gradient : all) {
    gradient->started = gradient->started || gradient->in_rows;
    if (!gradient->in_rows || gradient->then) {
      in_order.push_back(gradient);
    }
  }
  buckets_ = plan(in_order);
}

// A gradient in rows gets a bucket of its own that carries nothing, and only keeps its place.
std::vector<std::vector<Reducer::Range>> Reducer::plan(std::span<Gradient* const> gradients) const {
  int64_t total = 0;
  for (const Gradient* gradient : gradients) {
    total += gradient->in_rows ? 0 : gradient->parameter->chunk_bytes();
  }
  std::vector<BucketItem> items;
  const Gradient* previous = nullptr;
  for (const Gradient* gradient : gradients) {
    const Shard& shard = *gradient->parameter;
    const bool alike = previous != nullptr && previous->transport == gradient->transport &&
                       previous->sent_as() == gradient->sent_as() &&
                       previous->parameter->offloaded == shard.offloaded && !previous->then;
    const int64_t most = gradient->transport->max_bucket_bytes() / channel_.size();
    items.push_back({gradient->in_rows ? 1 : shard.layout.chunk(), size_of(gradient->sent_as()),
                     std::min(range_bytes(total), most), alike && !gradient->in_rows});
    previous = gradient;
  }
  std::vector<std::vector<Range>> buckets;
  for (const std::vector<BucketRange>& ranges : plan_buckets(items)) {
    std::vector<Range>& bucket = buckets.emplace_back();
    for (const auto& [item, begin, length] : ranges) {
      bucket.push_back({gradients[item], begin, length});
    }
  }
  return buckets;
}

// A rank that waits for a gather learns from the count that this one has left it behind.
void Reducer::note_ready() {
  ++ready_;
  arrived_ = 0;
  runtime_.mesh.offers().count_progress();
}

void Reducer::start_ready() {
  while (ready_ < buckets_.size()) {
    const std::vector<Range>& bucket = buckets_[ready_];
    while (arrived_ < bucket.size() && !bucket[arrived_].gradient->awaited) {
      ++arrived_;
    }
    if (arrived_ < bucket.size()) {
      break;
    }
    note_ready();
  }
  while (next_ < ready_ && start_next(Patience::kLimited)) {
  }
}

void Reducer::start_rest() {
  while (ready_ <= buckets_.size()) {  // The end counts as one more.
    note_ready();
  }
  while (next_ < buckets_.size()) {
    start_next(Patience::kUnlimited);
  }
  // A device's may not be launched until this rank insists, and a column's begin when a row's end.
  const auto is_on_device = [](const PendingBucket& pending) {
    return !pending.bucket->front().gradient->parameter->device.is_cpu();
  };
  if (runtime_.mesh.is_replicated() || std::ranges::any_of(reducing_, is_on_device)) {
    wait(0, 0, Patience::kUnlimited);
  }
}

void Reducer::finish() {
  start_rest();
  wait(0, 0, Patience::kUnlimited);
}

void Reducer::average_rows(Gradient& gradient) {
  if (!gradient.in_rows) {
    return;
  }
  {
    const ProfilerScope reducing("reduce rows", gradient.parameter->name,
                                 &gradient.parameter->counters->reduction_wait_ns);
    if (gradient.sum != nullptr) {
      gradient.sum->average.sum = AverageState::Sum::kClosed;
    }
    allocate_out(gradient);
    scatter_rows(runtime_, gradient);
  }
  gradient.accumulate = true;
  gradient.in_rows = false;
  if (runtime_.mesh.is_replicated()) {
    for (const std::vector<Range>& bucket : plan(std::array{&gradient})) {
      wait_for({average_among_replicas(bucket), &bucket}, Patience::kUnlimited);
    }
  }
}

void Reducer::allocate_out(Gradient& gradient) const {
  if (const Shard& shard = *gradient.parameter; !gradient.out.defined() && !given_up_) {
    const int64_t count = shard.layout.length(channel_.rank());
    if (!gradient.in_rows) {
      gradient.out = allocate_elements(count, gradient.dtype, shard.device, shard.offloaded);
    } else {
      gradient.out = shard.device.is_cpu() ? allocate_zeros(count, gradient.dtype)
                                           : zeros_for(gradient, count);
    }
  }
}

bool Reducer::wait_for(const PendingBucket& pending, Patience patience) {
  const Shard& first = *pending.bucket->front().gradient->parameter;
  const ProfilerScope waiting("wait for gradients of", label_of(first),
                              &first.counters->reduction_wait_ns);
  if (patience == Patience::kUnlimited) {
    pending.transfer->insist();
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
    std::exchange(due_, {})(*this);
  }
  if (const Gradient& first = *buckets_[next_].front().gradient; first.in_rows) {
    due_ = first.then;
    ++next_;
    return true;
  }
  if (!wait(Transport::kReductionsInFlight - 1, Transport::kReductionsInFlight, patience)) {
    return false;
  }
  const std::vector<Range>& bucket = buckets_[next_];
  for (const Range& range : bucket) {
    if (range.gradient->sum != nullptr) {
      range.gradient->sum->average.sum = AverageState::Sum::kClosed;
    }
  }
  reducing_.push_back({runtime_.watchdog.naming_losses([&] { return reduce(bucket); }), &bucket});
  ++next_;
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
    allocate_out(*gradient);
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
  return averager->average(ranges, dtype);
}

}  // namespace lazyshard
