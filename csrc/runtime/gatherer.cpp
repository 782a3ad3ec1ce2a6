#include "csrc/runtime/gatherer.h"

#include <c10/util/ScopeExit.h>

#include "csrc/device/no_dispatch_guard.h"
#include "csrc/runtime/activity.h"
#include "csrc/tensor/geometry.h"
#include "csrc/transport/interrupts.h"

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
  if (!must_request() && !std::exchange(voted_, true)) {
    vote_.cast();
  }
}

// A wait that was given up, or that a signal handler has paused, leaves the plan and the window in
// the middle of a change. A request needs neither.
bool Gatherer::must_request() const {
  const Fault fault = channel_.fault();
  return channel_.size() > 1 &&
         (is_in_signal_handler() || (fault != Fault::kNone && fault <= kReadable));
}

// In a scope the owners write in place, so there only a versioned request is safe.
bool Gatherer::is_mapped(const Shard& shard) const {
  return !in_scope() && shard.unit != nullptr && shard.unit->mapping.defined() &&
         (shard.is_settled() || (channel_.size() == 1 && shard.now.data.is_same(shard.home)));
}

// A member that an op is reading cannot be replaced with another dtype.
bool Gatherer::fits_window(const Shard& shard, c10::ScalarType dtype) const {
  const Unit* unit = shard.unit;
  if (in_scope() || unit == nullptr) {
    return false;
  }
  const c10::ScalarType room = unit->member(shard).room;
  return (room == shard.dtype || room == dtype) &&
         (unit->pins == 0 || !unit->is_current(shard) || unit->holds(shard, dtype));
}

Gatherer::Source Gatherer::in_mapping(const Shard& shard) const {
  return {shard.unit->place_of(shard, shard.unit->mapping), shard.dtype};
}

Gatherer::Source Gatherer::fetch(Shard& shard) {
  const at::Tensor buffer = allocate_bytes(shard.whole_bytes(), shard.device);
  ++shard.counters->gathers;
  count_received(shard, shard.dtype);
  const UnplannedLane::Target target{&shard, 0, shard.dtype};
  const Activity waiting("gather", shard.name, &shard.counters->gather_wait_ns);
  const Fault tolerated = channel_.fault();
  const TransferPtr transfer = unplanned_.fetch({&target, 1}, buffer);
  lock_.while_waiting([&] { channel_.await(*transfer, kReading, {}, tolerated); });
  return {span_of(buffer).data, shard.dtype, nullptr, buffer};
}

Gatherer::Source Gatherer::find(Shard& shard, c10::ScalarType dtype) {
  Unit* unit = shard.unit;
  if (must_request()) {
    return fetch(shard);
  }
  if (is_mapped(shard)) {
    count_mapped(*unit);
    return in_mapping(shard);
  }
  if (fits_window(shard, dtype) && pin_unit(*unit, shard, dtype)) {
    unit->window->streams().note(shard.device);
    return {unit->place_of(shard, unit->buffer), unit->dtypes[shard.seat], unit};
  }
  return fetch(shard);
}

at::Tensor Gatherer::copy_from(const Source& source, const Shard& shard, c10::ScalarType dtype) {
  const Unit* unit = shard.unit;
  const at::Tensor found =
      source.own.defined()
          ? source.own.view(source.dtype)
          : alias({source.data, shard.layout.numel() * size_of(source.dtype)}, source.dtype,
                  source.unit != nullptr ? unit->buffer : unit->mapping);
  const at::Tensor ordered = to_memory_order(found, shard.layout);
  return ordered.to(dtype, /*non_blocking=*/false,
                    /*copy=*/!source.own.defined() && same_storage(ordered, found));
}

void Gatherer::attach(LazyStorage& storage, Shard& shard, c10::ScalarType dtype, bool writable) {
  LazyStorage::Pinned& pinned = storage.pinned;
  const int64_t edition = shard.edition;
  Source source = find(shard, dtype);
  const auto done = c10::make_scope_exit([&] {
    if (source.unit != nullptr) {
      unpin_unit(*source.unit);
    }
  });
  if (pinned.count > 0) {  // Another thread attached it while this one waited.
    return;
  }
  pinned.edition = edition;
  if (writable || source.own.defined() || source.dtype != dtype || shard.layout.reorders()) {
    pinned.copy = copy_from(source, shard, dtype);
    shard.counters->add_gathered(static_cast<int64_t>(storage.nbytes()));
    storage.attach(span_of(pinned.copy).data);
  } else {
    pinned.unit = std::exchange(source.unit, nullptr);
    storage.attach(source.data);
  }
}

void Gatherer::pin(LazyStorage& storage, Shard& shard, c10::ScalarType dtype, bool writable) {
  LazyStorage::Pinned& pinned = storage.pinned;
  const NoDispatchGuard hidden;
  note_use(shard);
  shard.read_in_full = shard.read_in_full || dtype == shard.dtype;
  shard.wanted_as = shard.read_in_full ? shard.dtype : dtype;
  if (pinned.count == 0 && !storage.is_plain()) {
    attach(storage, shard, dtype, writable);
  }
  ++pinned.count;
  // Another thread may have held it since before a write, or hold it in memory that others share.
  if (!storage.is_plain() &&
      (pinned.edition != shard.edition || (writable && !pinned.copy.defined()))) {
    try {
      refresh(storage, shard, dtype);
    } catch (...) {
      unpin(storage, shard);
      throw;
    }
  }
  if (writable) {
    pinned.holder = std::this_thread::get_id();
  }
  if (pinned.unit != nullptr || pinned.copy.defined()) {
    (pinned.copy.defined() ? pinned.streams : pinned.unit->window->streams()).note(shard.device);
  }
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
  }
  pinned.holder = {};
  if (pinned.copy.defined()) {
    if (poisons_buffers()) {
      pinned.streams.overtake(shard.device);
      poison(pinned.copy);
    }
    std::exchange(pinned.streams, {}).record(std::exchange(pinned.copy, {}));
    shard.counters->add_gathered(-static_cast<int64_t>(storage.nbytes()));
  }
}

// An op that is running goes on with the memory that it has, which stays pinned.
void Gatherer::refresh(LazyStorage& storage, Shard& shard, c10::ScalarType dtype) {
  LazyStorage::Pinned& pinned = storage.pinned;
  const int64_t edition = shard.edition;
  const at::Tensor values = copy_of(shard);
  if (pinned.copy.defined()) {
    pinned.streams.overtake(storage.device());
    pinned.copy.copy_(values);
  } else {
    pinned.copy = values.to(dtype);
    shard.counters->add_gathered(static_cast<int64_t>(storage.nbytes()));
    storage.attach(span_of(pinned.copy).data);
  }
  pinned.edition = edition;
}

at::Tensor Gatherer::copy_of(Shard& shard) {
  const GatheredBytes counted(shard.counters, shard.whole_bytes());
  if (!is_mapped(shard) || must_request()) {
    return copy_from(fetch(shard), shard, shard.dtype);
  }
  ++shard.counters->gathers;
  ++shard.counters->planned_gathers;
  return copy_from(in_mapping(shard), shard, shard.dtype);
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

// Returns the step of the plan that this is, if any.
std::optional<size_t> Gatherer::move_to(Unit& unit) {
  if (current_ != nullptr && current_->window == unit.window) {
    current_->successor[static_cast<size_t>(phase_)] = &unit;
  }
  current_ = &unit;
  if (unit.mapping.defined()) {
    return std::nullopt;
  }
  trace_.record(unit);
  const std::optional<size_t> step = plan().find(unit, cursor_);
  cursor_ = step ? *step + 1 : cursor_;
  return step;
}

// False if, while this thread waited, another came to read the shard in another dtype.
bool Gatherer::pin_unit(Unit& unit, Shard& shard, c10::ScalarType dtype) {
  const bool moved = current_ != &unit;
  const bool planned = !unit.mapping.defined();
  const bool prefetched = unit.unused;
  const std::optional<size_t> step = moved ? move_to(unit) : std::nullopt;
  unit.last_use = ++clock_;
  // A planned gather may bring another dtype than this reader needs, and then a request follows.
  for (int slot = step ? plan().steps()[*step].slot : -1; !unit.holds(shard, dtype);) {
    if (!fits_window(shard, dtype)) {
      return false;
    }
    if (Unit* in_the_way = unit.arriving ? &unit : make_room(unit)) {
      await_arrival(*in_the_way);
      continue;
    }
    shard.wanted_as = shard.read_in_full ? shard.dtype : dtype;
    unit.editions[shard.seat] = -1;
    start_gather(unit, std::exchange(slot, -1));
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
    unpin_unit(unit);
    throw;
  }
  if (std::exchange(unit.unused, false) && planned) {
    unit.counters->prefetched_gathers += prefetched ? 1 : 0;
    trace_.record_gather();
  }
  return true;
}

void Gatherer::unpin_unit(Unit& unit) {
  if (--unit.pins == 0 && unit.place < 0 && !unit.arriving) {
    unit.window->evict(unit);
  }
}

// Gives `unit` a buffer, or returns a unit that has to arrive first.
Unit* Gatherer::make_room(Unit& unit) {
  Window& window = *unit.window;
  if (unit.buffer.defined() ||
      window.admit(unit, [](const Unit& other) { return !other.arriving; })) {
    return nullptr;
  }
  for (Unit* other : window.residents()) {
    if (other->arriving) {
      return other;
    }
  }
  window.admit_outside(unit);
  return nullptr;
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
      targets.push_back({&shard, member.whole_offset, member.wanted()});
    }
  }
  if (targets.empty()) {
    return;
  }
  const Activity gathering("gather", unit.name);
  unit.window->streams().overtake(unit.parcel.device());
  if (slot >= 0 && unit.pins == 0 && is_settled(unit)) {
    unit.arriving = channel_.naming_losses([&] { return planned_.claim(slot, unit.buffer); });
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
    unit.editions[shard->seat] = shard->edition;
    unit.dtypes[shard->seat] = dtype;
    count_received(*shard, dtype);
  }
}

void Gatherer::await_arrival(Unit& unit) {
  while (const std::shared_ptr<Transfer> transfer = unit.arriving) {
    lock_.while_waiting([&, slot = unit.slot] {
      const Activity waiting("wait", unit.name, &unit.counters->gather_wait_ns);
      const std::lock_guard one_at_a_time(unit.polling);
      slot >= 0 ? planned_.await(*transfer, slot) : channel_.await(*transfer, kReading);
    });
    if (unit.arriving == transfer) {
      unit.arriving.reset();
      std::erase(arriving_, &unit);
    }
  }
}

void Gatherer::finish_arrivals() {
  while (!arriving_.empty()) {
    await_arrival(*arriving_.front());
  }
}

std::optional<uint64_t> Gatherer::end_stretch() {
  for (Unit* unit : arriving_) {
    unit->unused = false;
  }
  finish_arrivals();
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
