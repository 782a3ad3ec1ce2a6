#include "csrc/runtime/gatherer.h"

#include "csrc/device/no_dispatch_guard.h"

namespace lazyshard {
namespace {

constexpr int kPrefetchDepth = 2;  // The default window leaves room for one.
constexpr size_t kPrefetchSight = 32;
constexpr std::string_view kReading = "for the owners of a tensor that it reads";

bool is_settled(const Unit& unit) {
  return std::ranges::all_of(unit.parcel.members, [&](const Parcel::Member& member) {
    return !unit.seats(*member.shard) || member.shard->is_settled();
  });
}

}  // namespace

void Gatherer::pin(ShardedStorage& storage, bool writable) {
  Shard& shard = storage.shard();
  ShardedStorage::Pinned& pinned = storage.pinned;
  if (!std::exchange(shard.used, true)) {
    shard.first_use = ++clock_;
  }
  if (pinned.count == 0) {
    const NoDispatchGuard hidden;
    if (!std::exchange(voted_, true)) {
      vote_.cast();
    }
    notice_edits(shard);
    // In a scope the owners write in place, so only a versioned request is safe.
    Unit* unit = writable || phase_ == Phase::kScope ? nullptr : shard.unit;
    if (unit == nullptr) {
      pinned.copy = copy_of(shard);
      shard.counters->add_gathered(shard.whole_bytes());
      storage.attach(span_of(pinned.copy).data);
    } else if (unit->mapping.defined() && shard.is_settled()) {
      count_mapped(*unit);
      storage.attach(span_of(unit->mapping).data + unit->parcel.members[shard.seat].whole_offset);
    } else {
      pin_unit(*unit, shard);
      pinned.unit = unit;
      storage.attach(span_of(unit->buffer).data + unit->parcel.members[shard.seat].whole_offset);
    }
  }
  ++pinned.count;
  (pinned.unit != nullptr ? pinned.unit->streams : pinned.streams).note(shard.device);
}

void Gatherer::unpin(ShardedStorage& storage) {
  ShardedStorage::Pinned& pinned = storage.pinned;
  if (--pinned.count > 0) {
    return;
  }
  storage.detach();
  if (pinned.unit != nullptr) {
    unpin_unit(*std::exchange(pinned.unit, nullptr));
  } else if (pinned.copy.defined()) {
    pinned.streams.retire(pinned.copy);
    pinned.copy.reset();
    storage.shard().counters->add_gathered(-storage.shard().whole_bytes());
  }
}

void Gatherer::refresh(ShardedStorage& storage) {
  if (storage.pinned.copy.defined()) {
    fetch_into(storage.shard(), storage.pinned.copy);
  }
}

at::Tensor Gatherer::copy_of(Shard& shard) {
  at::Tensor buffer = allocate_bytes(shard.whole_bytes(), shard.device);
  const Unit* unit = shard.unit;
  if (unit != nullptr && unit->mapping.defined() && shard.is_settled() && phase_ != Phase::kScope) {
    ++shard.counters->gathers;
    const int64_t offset = unit->parcel.members[shard.seat].whole_offset;
    copy_bytes(span_of(buffer).data, {span_of(unit->mapping).data + offset, shard.whole_bytes()},
               at::kCPU);
  } else {
    fetch_into(shard, buffer);
  }
  return buffer;
}

void Gatherer::fetch_into(Shard& shard, const at::Tensor& buffer) {
  ++shard.counters->gathers;
  const UnplannedLane::Target target{&shard, 0};
  channel_.await(*unplanned_.fetch({&target, 1}, buffer), kReading);
}

void Gatherer::notice_edits(Shard& shard) {
  if (!shard.edits || shard.edits->current_version() == shard.edits_seen) {
    return;
  }
  shard.edits_seen = shard.edits->current_version();
  shard.norm.reset();
  shard.settled_version = -1;
  if (shard.unit != nullptr && shard.unit->buffer.defined()) {
    shard.unit->versions[shard.seat] = -1;
  }
}

// Nothing moves, but the unit in use is counted as gathered so that stats read alike everywhere.
void Gatherer::count_mapped(Unit& unit) {
  if (mapped_ == &unit) {
    return;
  }
  if (mapped_ != nullptr) {
    mapped_->counters->add_gathered(-mapped_->parcel.bytes);
  }
  mapped_ = &unit;
  unit.counters->add_gathered(unit.parcel.bytes);
  ++unit.counters->gathers;
  ++unit.counters->planned_gathers;
}

void Gatherer::pin_unit(Unit& unit, const Shard& shard) {
  const bool moved = current_ != &unit;
  const bool planned = !unit.mapping.defined();
  std::optional<size_t> step;
  if (moved) {
    if (current_ != nullptr && current_->window == unit.window) {
      current_->successor[static_cast<size_t>(phase_)] = &unit;
    }
    current_ = &unit;
    if (planned) {
      trace_.record(unit);
      step = plan().find(unit, cursor_);
      cursor_ = step ? *step + 1 : cursor_;
    }
  }
  unit.last_use = ++clock_;
  if (!unit.holds(shard)) {
    await_arrival(unit);
    make_room(unit);
    start_gather(unit, step ? plan().steps()[*step].slot : -1);
  }
  ++unit.pins;
  try {
    if (moved && planned) {
      prefetch(unit, step.has_value());
    }
    await_arrival(unit);
  } catch (...) {
    --unit.pins;
    throw;
  }
  if (std::exchange(unit.unused, false) && planned) {
    trace_.record_gather();
  }
}

void Gatherer::unpin_unit(Unit& unit) {
  if (--unit.pins == 0 && unit.place < 0) {
    unit.window->evict(unit);
  }
}

void Gatherer::make_room(Unit& unit) {
  Window& window = *unit.window;
  if (unit.buffer.defined() ||
      window.admit(unit, [](const Unit& other) { return !other.arriving; })) {
    return;
  }
  for (Unit* other : window.residents()) {
    await_arrival(*other);
  }
  if (!window.admit(unit, [](const Unit&) { return true; })) {
    window.admit_outside(unit);
  }
}

void Gatherer::prefetch(Unit& current, bool on_plan) {
  std::vector<const Unit*> needed_sooner;
  const auto try_start = [&](Unit& unit, int slot) {
    const auto may_evict = [&](const Unit& other) {
      return !other.arriving && std::ranges::find(needed_sooner, &other) == needed_sooner.end();
    };
    if (unit.arriving || unit.pins > 0) {
      return true;
    }
    if (!unit.buffer.defined() && !unit.window->admit(unit, may_evict)) {
      return false;
    }
    unit.last_use = ++clock_;
    start_gather(unit, slot);
    return true;
  };
  if (!on_plan) {
    if (Unit* guess = current.successor[static_cast<size_t>(phase_)]) {
      try_start(*guess, -1);
    }
    return;
  }
  const auto ahead = plan().steps().subspan(cursor_);
  int depth = 0;
  for (const auto& [unit, slot] : ahead.first(std::min(ahead.size(), kPrefetchSight))) {
    if (slot >= 0 && (!try_start(*unit, slot) || ++depth == kPrefetchDepth)) {
      return;
    }
    needed_sooner.push_back(unit);
  }
}

// Brings the members that are missing or stale into the unit's buffer.
void Gatherer::start_gather(Unit& unit, int slot) {
  std::vector<UnplannedLane::Target> stale;
  for (const Parcel::Member& member : unit.parcel.members) {
    Shard& shard = *member.shard;
    if (unit.seats(shard) && !unit.holds(shard) &&
        !(unit.mapping.defined() && shard.is_settled())) {
      stale.push_back({&shard, member.whole_offset});
    }
  }
  if (stale.empty()) {
    return;
  }
  unit.streams.retire(unit.buffer);
  unit.slot = slot >= 0 && unit.pins == 0 && is_settled(unit) ? slot : -1;
  if (unit.slot >= 0) {
    unit.arriving = planned_.claim(slot, unit.buffer);
  }
  if (unit.arriving) {
    ++unit.counters->planned_gathers;
  } else {
    unit.slot = -1;
    unit.arriving = unplanned_.fetch(stale, unit.buffer);
  }
  ++unit.counters->gathers;
  unit.unused = true;
  arriving_.push_back(&unit);
  for (const UnplannedLane::Target& target : stale) {
    unit.versions[target.shard->seat] = target.shard->now.stamp.version;
  }
}

void Gatherer::await_arrival(Unit& unit) {
  if (!unit.arriving) {
    return;
  }
  if (unit.slot >= 0) {
    planned_.await(*unit.arriving, unit.slot);
  } else {
    channel_.await(*unit.arriving, kReading);
  }
  unit.arriving.reset();
  std::erase(arriving_, &unit);
}

std::optional<uint64_t> Gatherer::end_stretch() {
  while (!arriving_.empty()) {
    Unit& unit = *arriving_.front();
    await_arrival(unit);
    unit.unused = false;
  }
  if (mapped_ != nullptr) {
    mapped_->counters->add_gathered(-mapped_->parcel.bytes);
  }
  current_ = mapped_ = nullptr;
  return trace_.empty() ? std::nullopt : std::optional(trace_.hash());
}

void Gatherer::keep_trace() { plan() = std::move(trace_); }

void Gatherer::forget(const Unit& unit) {
  for (Plan& plan : plans_) {
    plan.forget(unit);
  }
}

void Gatherer::start_stretch(int64_t epoch, Phase phase) {
  follows_backward_ = phase_ == Phase::kBackward && phase == Phase::kForward;
  phase_ = phase;
  trace_ = {};
  cursor_ = 0;
  voted_ = false;
  planned_.start(epoch, plan().slots());
}

}  // namespace lazyshard
