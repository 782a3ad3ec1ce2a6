#include "csrc/runtime/gatherer.h"

#include <c10/util/ScopeExit.h>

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

void Gatherer::note_use(Shard& shard) {
  if (!std::exchange(shard.used, true)) {
    shard.first_use = ++clock_;
  }
  if (!std::exchange(voted_, true)) {
    vote_.cast();
  }
  notice_edits(shard);
}

// In a scope the owners write in place, so there only a versioned request is safe.
bool Gatherer::is_mapped(const Shard& shard) const {
  return phase_ != Phase::kScope && shard.unit != nullptr && shard.unit->mapping.defined() &&
         shard.is_settled();
}

// A member that an op is reading cannot be replaced with another dtype.
bool Gatherer::fits_window(const Shard& shard, c10::ScalarType dtype) const {
  const Unit* unit = shard.unit;
  return phase_ != Phase::kScope && unit != nullptr &&
         (unit->pins == 0 || !unit->is_current(shard) || unit->holds(shard, dtype));
}

void Gatherer::pin(ShardedStorage& storage, bool writable) {
  Shard& shard = storage.shard();
  LazyStorage::Pinned& pinned = storage.pinned;
  const NoDispatchGuard hidden;
  note_use(shard);
  shard.read_in_full = true;
  shard.wanted_as = shard.dtype;
  if (pinned.count > 0) {
    // It is attached already.
  } else if (!writable && is_mapped(shard)) {
    count_mapped(*shard.unit);
    storage.attach(shard.unit->place_of(shard, shard.unit->mapping));
  } else if (!writable && fits_window(shard, shard.dtype)) {
    pin_unit(*shard.unit, shard, shard.dtype);
    pinned.unit = shard.unit;
    storage.attach(shard.unit->place_of(shard, shard.unit->buffer));
  } else {
    pinned.copy = copy_of(shard);
    shard.counters->add_gathered(shard.whole_bytes());
    storage.attach(span_of(pinned.copy).data);
  }
  ++pinned.count;
  (pinned.unit != nullptr ? pinned.unit->streams : pinned.streams).note(shard.device);
}

void Gatherer::pin(CastStorage& cast) {
  Shard& shard = cast.source().shard();
  LazyStorage::Pinned& pinned = cast.pinned;
  const NoDispatchGuard hidden;
  note_use(shard);
  shard.wanted_as = shard.read_in_full ? shard.dtype : cast.dtype;
  const auto cast_from = [&](std::byte* whole, const at::Tensor& memory) {
    pinned.copy = alias({whole, shard.whole_bytes()}, shard.dtype, memory).to(cast.dtype);
    shard.counters->add_gathered(static_cast<int64_t>(cast.nbytes()));
    cast.attach(span_of(pinned.copy).data);
  };
  Unit* unit = shard.unit;
  if (pinned.count > 0) {
    // It is attached already.
  } else if (is_mapped(shard)) {
    count_mapped(*unit);
    cast_from(unit->place_of(shard, unit->mapping), unit->mapping);
  } else if (!fits_window(shard, cast.dtype)) {
    const at::Tensor whole = copy_of(shard);
    cast_from(span_of(whole).data, whole);
  } else {
    pin_unit(*unit, shard, cast.dtype);
    if (unit->dtypes[shard.seat] == cast.dtype) {
      pinned.unit = unit;
      cast.attach(unit->place_of(shard, unit->buffer));
    } else {
      const auto done = c10::make_scope_exit([&] { unpin_unit(*unit); });
      unit->streams.note(shard.device);
      cast_from(unit->place_of(shard, unit->buffer), unit->buffer);
    }
  }
  ++pinned.count;
  (pinned.unit != nullptr ? pinned.unit->streams : pinned.streams).note(shard.device);
}

void Gatherer::unpin(LazyStorage& storage, Shard& shard) {
  LazyStorage::Pinned& pinned = storage.pinned;
  if (--pinned.count > 0) {
    return;
  }
  if (!storage.is_plain()) {  // A cast may become plain under an op that reads it.
    storage.detach();
  }
  if (pinned.unit != nullptr) {
    unpin_unit(*std::exchange(pinned.unit, nullptr));
  } else if (pinned.copy.defined()) {
    pinned.streams.retire(pinned.copy);
    pinned.copy.reset();
    shard.counters->add_gathered(-static_cast<int64_t>(storage.nbytes()));
  }
}

void Gatherer::refresh(ShardedStorage& storage) {
  if (storage.pinned.copy.defined()) {
    fetch_into(storage.shard(), storage.pinned.copy);
  }
}

at::Tensor Gatherer::copy_of(Shard& shard) {
  at::Tensor buffer = allocate_bytes(shard.whole_bytes(), shard.device);
  if (is_mapped(shard)) {
    ++shard.counters->gathers;
    ++shard.counters->planned_gathers;
    copy_bytes(span_of(buffer).data,
               {shard.unit->place_of(shard, shard.unit->mapping), shard.whole_bytes()}, at::kCPU);
  } else {
    fetch_into(shard, buffer);
  }
  return buffer;
}

void Gatherer::fetch_into(Shard& shard, const at::Tensor& buffer) {
  ++shard.counters->gathers;
  count_received(shard, shard.dtype);
  const UnplannedLane::Target target{&shard, 0, shard.dtype};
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

void Gatherer::count_received(const Shard& shard, c10::ScalarType dtype) {
  shard.counters->received_bytes += (shard.layout.numel() - shard.layout.length(channel_.rank())) *
                                    static_cast<int64_t>(c10::elementSize(dtype));
}

void Gatherer::pin_unit(Unit& unit, const Shard& shard, c10::ScalarType dtype) {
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
  // A planned gather may bring another dtype than this reader needs, and then a request follows.
  for (int slot = step ? plan().steps()[*step].slot : -1; !unit.holds(shard, dtype); slot = -1) {
    await_arrival(unit);
    make_room(unit);
    unit.versions[shard.seat] = -1;
    start_gather(unit, slot);
  }
  ++unit.pins;
  try {
    if (step) {
      prefetch_planned();
    } else if (Unit* guess =
                   moved && planned ? unit.successor[static_cast<size_t>(phase_)] : nullptr) {
      try_prefetch(*guess, -1, {});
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

// False if there is no room.
bool Gatherer::try_prefetch(Unit& unit, int slot, std::span<const Unit* const> needed_sooner) {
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
}

void Gatherer::prefetch_planned() {
  const auto ahead = plan().steps().subspan(cursor_);
  std::vector<const Unit*> needed_sooner;
  int depth = 0;
  for (const auto& [unit, slot] : ahead.first(std::min(ahead.size(), kPrefetchSight))) {
    if (slot >= 0 && (!try_prefetch(*unit, slot, needed_sooner) || ++depth == kPrefetchDepth)) {
      return;
    }
    needed_sooner.push_back(unit);
  }
}

// Brings the members that are missing or stale into the unit's buffer.
void Gatherer::start_gather(Unit& unit, int slot) {
  std::vector<UnplannedLane::Target> targets;
  for (const Parcel::Member& member : unit.parcel.members) {
    Shard& shard = *member.shard;
    if (unit.seats(shard) && !unit.is_current(shard) && !is_mapped(shard)) {
      targets.push_back({&shard, member.whole_offset, shard.wanted_as});
    }
  }
  if (targets.empty()) {
    return;
  }
  unit.streams.retire(unit.buffer);
  if (slot >= 0 && unit.pins == 0 && is_settled(unit)) {
    unit.arriving = planned_.claim(slot, unit.buffer);
  }
  unit.slot = unit.arriving ? slot : -1;
  if (unit.arriving) {
    ++unit.counters->planned_gathers;
    targets.clear();
    for (const Parcel::Member& member : unit.parcel.members) {
      if (unit.seats(*member.shard)) {
        targets.push_back({member.shard.get(), member.whole_offset, member.sent.scalar_type()});
      }
    }
  } else {
    unit.arriving = unplanned_.fetch(targets, unit.buffer);
  }
  ++unit.counters->gathers;
  unit.unused = true;
  arriving_.push_back(&unit);
  for (const auto& [shard, offset, dtype] : targets) {
    unit.versions[shard->seat] = shard->now.stamp.version;
    unit.dtypes[shard->seat] = dtype;
    count_received(*shard, dtype);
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

void Gatherer::keep_trace() {
  plan() = std::move(trace_);
  plan().fix_dtypes();
}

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
  for (const auto& [unit, slot] : plan().steps()) {
    if (slot >= 0) {
      unit->parcel.refresh();
    }
  }
  planned_.start(epoch, plan().slots());
  if (phase == Phase::kBackward) {  // A forward may not come; a backward has begun.
    prefetch_planned();
  }
}

}  // namespace lazyshard
