#include "csrc/runtime/gather/prefetcher.h"

namespace lazyshard {
namespace {

constexpr int kPrefetchDepth = 2;  // The default cache leaves room for one.
constexpr size_t kPrefetchSight = 32;

}  // namespace

bool Prefetcher::acquire(Shard& shard, c10::ScalarType dtype) {
  if (!gathers_.fits_cache(shard, dtype)) {
    return false;
  }
  Unit& unit = *shard.gather.unit;
  CacheEntry& entry = unit.entry;
  const bool moved = current_ != &unit;
  const bool is_traced = !unit.layout.view.defined();
  const bool prefetched = entry.unread;
  const size_t expected = cursor_;
  const std::optional<size_t> step = moved ? move_to(unit) : std::nullopt;
  entry.last_use = gathers_.tick();
  gathers_.count_rider(unit);
  offers_.resume();

  // A prefetch may bring another dtype than this reader needs, and then a second gather follows.
  const bool is_planned = step == expected && plan().steps()[expected].gathers;
  while (!unit.holds(shard, dtype)) {
    if (!gathers_.fits_cache(shard, dtype)) {
      return false;  // While this thread waited, another came to read it in another dtype.
    }
    if (Unit* in_the_way = entry.arriving ? &unit : unit.cache->make_room(unit)) {
      gathers_.await(*in_the_way);
      continue;
    }
    shard.gather.wanted_as = shard.gather.read_in_full ? shard.dtype : dtype;
    entry.generations[shard.gather.index] = -1;
    gathers_.start(unit, is_planned ? step : std::nullopt, &shard);
  }

  ++entry.pins;
  try {
    if (step) {
      prefetch_planned(plan(), cursor_);
    } else if (moved && is_traced && unit.successor[phase()] != nullptr) {
      try_prefetch(*unit.successor[phase()], std::nullopt, {});
    }
    gathers_.await(unit);
  } catch (...) {
    release(unit);
    throw;
  }
  if (std::exchange(entry.unread, false) && is_traced) {
    unit.counters->prefetched_gathers += prefetched ? 1 : 0;
    trace_.record_gather();
  }
  return true;
}

void Prefetcher::release(Unit& unit) {
  if (--unit.entry.pins == 0 && unit.entry.offset < 0 && !unit.entry.arriving) {
    unit.cache->evict(unit);
  }
}

// Returns the step of the plan that this is, if any.
std::optional<size_t> Prefetcher::move_to(Unit& unit) {
  if (current_ != nullptr && current_->cache == unit.cache) {
    current_->successor[phase()] = &unit;
  }
  current_ = &unit;
  if (epoch_.phase == Phase::kForward && unit.laps < 2 && unit.laps++ == 0) {
    lapped_.push_back(&unit);
  }
  if (unit.layout.view.defined()) {
    return std::nullopt;
  }
  trace_.record(unit);
  const std::optional<size_t> step = plan().find(unit, cursor_);
  cursor_ = step ? *step + 1 : cursor_;
  return step;
}

// False if there is no room.
bool Prefetcher::try_prefetch(Unit& unit, std::optional<size_t> step,
                              std::span<const Unit* const> needed_sooner) {
  const auto may_evict = [&](const Unit& other) {
    return !other.entry.arriving && std::ranges::find(needed_sooner, &other) == needed_sooner.end();
  };
  if (unit.entry.arriving || unit.entry.pins > 0) {
    return true;
  }
  if (!unit.entry.buffer.defined() && !unit.cache->admit(unit, may_evict)) {
    return false;
  }
  unit.entry.last_use = gathers_.tick();
  gathers_.start(unit, step);
  return true;
}

void Prefetcher::prefetch_planned(const Plan& plan, size_t step) {
  const auto ahead = plan.steps().subspan(step);
  std::vector<const Unit*> needed_sooner;
  int depth = 0;
  for (const auto& [unit, gathers] : ahead.first(std::min(ahead.size(), kPrefetchSight))) {
    if (gathers && (!try_prefetch(*unit, step, needed_sooner) || ++depth == kPrefetchDepth)) {
      return;
    }
    needed_sooner.push_back(unit);
    ++step;
  }
}

std::optional<uint64_t> Prefetcher::end_epoch() {
  if (!trace_.empty() || epoch_.phase == Phase::kBackward) {  // Else the forward may yet come.
    gathers_.disown_prefetches();
    if (epoch_.phase == Phase::kForward && !epoch_.follows_backward) {
      fences_before_forward_ = idle_fences_;
    }
    idle_fences_ = 0;
  }
  ++idle_fences_;
  current_ = nullptr;
  for (Unit* unit : std::exchange(lapped_, {})) {
    unit->laps = 0;
  }
  return trace_.empty() ? std::nullopt : std::optional(trace_.hash());
}

// A device's host runs ahead of it, which hides the offers.
void Prefetcher::anticipate_forward() {
  const Plan& forward = plans_[static_cast<size_t>(Phase::kForward)];
  const auto may_ride = [](const Plan::Step& step) {
    return step.unit->layout.device().is_cpu() && !step.unit->counters->may_be_edited &&
           step.unit->transport->takes_offers(Occasion::kPlanned);
  };
  if (idle_fences_ == fences_before_forward_ && std::ranges::all_of(forward.steps(), may_ride)) {
    prefetch_planned(forward, 0);
    gathers_.note_riders();
  }
}

void Prefetcher::stop_anticipating(const Shard& shard) {
  if (shard.gather.unit == nullptr || std::exchange(shard.counters->may_be_edited, true)) {
    return;
  }
  for (const Plan::Step& step : plans_[static_cast<size_t>(Phase::kForward)].steps()) {
    if (CacheEntry& entry = step.unit->entry; entry.unread && entry.pins == 0 && trace_.empty()) {
      std::ranges::fill(entry.generations, -1);
    }
  }
}

void Prefetcher::keep_trace() { plan() = std::move(trace_); }

void Prefetcher::forget(const Unit& unit) {
  for (Plan& plan : plans_) {
    plan.forget(unit);
  }
}

void Prefetcher::begin_epoch() {
  trace_ = {};
  cursor_ = 0;
  if (epoch_.phase == Phase::kBackward) {
    prefetch_planned(plan(), 0);
  }
}

}  // namespace lazyshard
