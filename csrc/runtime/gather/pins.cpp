#include "csrc/runtime/gather/pins.h"

#include <c10/util/ScopeExit.h>

#include "csrc/compat/autograd.h"
#include "csrc/device/no_dispatch_guard.h"
#include "csrc/tensor/geometry.h"

namespace lazyshard {

void Pins::pin(PinnableStorage& storage, Shard& shard, c10::ScalarType dtype, bool writable) {
  const NoDispatchGuard hidden;
  note_use(shard);
  GatherState& state = shard.gather;
  state.read_in_full = state.read_in_full || dtype == shard.dtype;
  state.wanted_as = state.read_in_full ? shard.dtype : dtype;
  state.rows.note_whole_read(visit_of(shard));
  if (storage.pins_ == 0 && !storage.is_plain()) {
    attach(storage, shard, dtype, writable);
  }
  ++storage.pins_;
  // Another thread may have held it since before a write, or hold it in memory that others share.
  if (!storage.is_plain() &&
      (storage.generation_ != shard.generation() || (writable && !storage.copy_.defined()))) {
    try {
      refresh(storage, shard, dtype);
    } catch (...) {
      unpin(storage, shard);
      throw;
    }
  }
  if (writable) {
    storage.holder_ = std::this_thread::get_id();
  }
  if (storage.copy_.defined()) {
    storage.streams_.note(shard.device);
  } else if (storage.unit_ != nullptr) {
    storage.unit_->cache->streams().note(shard.device);
  }
}

void Pins::unpin(PinnableStorage& storage, Shard& shard) {
  if (--storage.pins_ > 0) {
    return;
  }
  if (!storage.is_plain()) {  // A cast may become plain under an op that reads it.
    storage.detach();
  }
  if (storage.unit_ != nullptr) {
    Prefetcher::release(*std::exchange(storage.unit_, nullptr));
  }
  storage.holder_ = {};
  if (storage.copy_.defined()) {
    if (poisons_buffers()) {
      storage.streams_.overtake(shard.device);
      poison(storage.copy_);
    }
    std::exchange(storage.streams_, {}).record(std::exchange(storage.copy_, {}));
    shard.counters->add_gathered(-static_cast<int64_t>(storage.nbytes()));
  }
}

// A tensor with no unit is never kept, so each read is a visit.
int64_t Pins::visit_of(const Shard& shard) {
  const Unit* unit = shard.gather.unit;
  return unit != nullptr ? epochs_ + unit->cache->count_evictions() : -gathers_.tick();
}

// A request stalls a device's host, which in training would have run ahead.
bool Pins::may_read_rows(const Shard& shard) const {
  const bool trains = c10::GradMode::is_enabled() || compat::is_inside_backward();
  return channel_.size() > 1 && !shard.is_private && !shard.layout.reorders() &&
         !gathers_.must_request() && !gathers_.can_view(shard) &&
         (shard.device.is_cpu() || gathers_.can_pull(shard) || !trains);
}

at::Tensor Pins::read_rows(Shard& shard, c10::ArrayRef<ElementRange> ranges,
                           c10::ScalarType dtype) {
  int64_t count = 0;
  for (const ElementRange& range : ranges) {
    count += range.length;
  }
  int64_t cost = count * shard.itemsize() + RowUse::kReadCost;
  if (!shard.device.is_cpu() && !gathers_.can_pull(shard)) {  // Through the host.
    cost = 2 * cost + 16 * RowUse::kReadCost;
  }
  const Unit* unit = shard.gather.unit;
  const bool is_gathered = unit != nullptr && unit->contains(shard) && unit->holds(shard, dtype);
  if (!shard.gather.rows.spend(visit_of(shard), cost, shard.whole_bytes() / RowUse::kShare,
                               is_gathered)) {
    return {};
  }
  note_use(shard);
  return gathers_.read_ranges(shard, ranges, count).to(dtype);
}

void Pins::note_use(Shard& shard) {
  if (!std::exchange(shard.gather.used, true)) {
    shard.gather.first_use = gathers_.tick();
  }
  if (!has_voted_ && !gathers_.must_request()) {
    has_voted_ = true;
    release_vote_.cast();
  }
}

void Pins::attach(PinnableStorage& storage, Shard& shard, c10::ScalarType dtype, bool writable) {
  const int64_t generation = shard.generation();
  if (shard.is_private) {
    refresh(storage, shard, dtype);
    return;
  }
  Source source = find(shard, dtype);
  const auto done = c10::make_scope_exit([&] {
    if (source.unit != nullptr) {
      Prefetcher::release(*source.unit);
    }
  });
  if (storage.pins_ > 0) {  // Another thread attached it while this one waited.
    return;
  }
  storage.generation_ = generation;
  if (writable || source.own.defined() || source.dtype != dtype || shard.layout.reorders()) {
    storage.copy_ = copy_from(source, shard, dtype);
    shard.counters->add_gathered(static_cast<int64_t>(storage.nbytes()));
    storage.attach(span_of(storage.copy_).data);
  } else {
    storage.unit_ = std::exchange(source.unit, nullptr);
    storage.attach(source.data);
  }
}

Pins::Source Pins::find(Shard& shard, c10::ScalarType dtype) {
  Unit* unit = shard.gather.unit;
  if (gathers_.must_request()) {
    return read_alone(shard, /*keeps=*/false);
  }
  if (gathers_.can_view(shard)) {
    count_view(unit);
    return in_view(shard);
  }
  if (prefetcher_.acquire(shard, dtype)) {
    unit->cache->streams().note(shard.device);
    return {unit->place_of(shard, unit->entry.buffer), unit->entry.dtypes[shard.gather.index],
            unit};
  }
  return read_alone(shard, /*keeps=*/false);
}

Pins::Source Pins::read_alone(Shard& shard, bool keeps) {
  const at::Tensor buffer = gathers_.read_alone(shard, keeps);
  return {span_of(buffer).data, shard.dtype, nullptr, buffer};
}

Pins::Source Pins::in_view(const Shard& shard) {
  const Unit& unit = *shard.gather.unit;
  return {unit.place_of(shard, unit.layout.view), shard.dtype};
}

at::Tensor Pins::copy_from(const Source& source, const Shard& shard, c10::ScalarType dtype) {
  const Unit* unit = shard.gather.unit;
  const at::Tensor found =
      source.own.defined()
          ? source.own.view(source.dtype)
          : alias({source.data, shard.layout.numel() * size_of(source.dtype)}, source.dtype,
                  source.unit != nullptr ? unit->entry.buffer : unit->layout.view);
  const at::Tensor ordered = to_memory_order(found, shard.layout);
  return ordered.to(dtype, /*non_blocking=*/false,
                    /*copy=*/!source.own.defined() && same_storage(ordered, found));
}

at::Tensor Pins::copy_of(Shard& shard) {
  const GatheredBytes counted(shard.counters, shard.whole_bytes());
  if (shard.is_private) {
    return privates_.read(shard);
  }
  if (!gathers_.can_view(shard) || gathers_.must_request()) {
    return copy_from(read_alone(shard, /*keeps=*/true), shard, shard.dtype);
  }
  ++shard.counters->gathers;
  ++shard.counters->planned_gathers;
  return copy_from(in_view(shard), shard, shard.dtype);
}

// Gives a pinned storage a copy of its own, with the present values. An op that is running goes on
// with the memory that it has, which stays pinned.
void Pins::refresh(PinnableStorage& storage, Shard& shard, c10::ScalarType dtype) {
  const int64_t generation = shard.generation();
  const at::Tensor values = copy_of(shard);
  if (storage.copy_.defined()) {
    storage.streams_.overtake(storage.device());
    storage.copy_.copy_(values);
  } else {
    storage.copy_ = values.to(dtype);
    shard.counters->add_gathered(static_cast<int64_t>(storage.nbytes()));
    storage.attach(span_of(storage.copy_).data);
  }
  storage.generation_ = generation;
}

void Pins::after_write(ShardedStorage& storage, bool in_scope) {
  if (storage.holder_ == std::thread::id()) {
    return;
  }
  if (in_scope) {
    written_while_held_.push_back(c10::intrusive_ptr<ShardedStorage>::reclaim_copy(&storage));
  }
  if (!in_scope || storage.holder_ == std::this_thread::get_id()) {
    const NoDispatchGuard hidden;
    refresh(storage, storage.shard(), storage.meta().dtype);
  }
}

std::pair<int64_t, uint64_t> Pins::state_of_copy(const PinnableStorage& storage) {
  const NoDispatchGuard hidden;
  return {storage.generation_, fingerprint(storage.copy_)};
}

// Nothing moves, but the unit in use is counted as gathered so that stats read alike everywhere.
void Pins::count_view(Unit* unit) {
  if (viewed_ == unit) {
    return;
  }
  if (viewed_ != nullptr) {
    viewed_->counters->add_gathered(-viewed_->layout.bytes);
  }
  viewed_ = unit;
  if (unit != nullptr) {
    unit->counters->add_gathered(unit->layout.bytes);
    ++unit->counters->gathers;
    ++unit->counters->planned_gathers;
  }
}

void Pins::end_epoch() {
  count_view(nullptr);
  has_voted_ = false;
  ++epochs_;
}

}  // namespace lazyshard
