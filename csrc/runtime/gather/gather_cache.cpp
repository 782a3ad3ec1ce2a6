#include "csrc/runtime/gather/gather_cache.h"

namespace lazyshard {
namespace {

// The units that follow `unit`, if the forwards of this epoch have come round to it before.
std::vector<const Unit*> cycle_after(const Unit& unit) {
  std::vector<const Unit*> cycle;
  if (unit.laps < 2) {
    return cycle;
  }
  for (const Unit* next = unit.successor[0]; next != &unit; next = next->successor[0]) {
    if (next == nullptr || std::ranges::find(cycle, next) != cycle.end()) {
      return {};
    }
    cycle.push_back(next);
  }
  return cycle;
}

}  // namespace

// As a rule, when it was last used. In a cycle the oldest is the next to be needed, so there the
// worth is by how soon that will be.
int64_t GatherCache::worth_of(const Unit& resident, std::span<const Unit* const> cycle) {
  return cycle.empty() ? resident.entry.last_use
                       : cycle.end() - std::ranges::find(cycle, &resident);
}

bool GatherCache::admit(Unit& unit, c10::function_ref<bool(const Unit&)> may_evict) {
  const int64_t size = unit.layout.bytes;
  const auto overlaps = [&](const Unit* other, int64_t offset) {
    return other->entry.offset >= 0 && other->entry.offset < offset + size &&
           offset < other->entry.offset + other->layout.bytes;
  };
  // The two ends come first: there, any two units that fit together by size also fit by place.
  std::vector<int64_t> offsets{0, capacity_ - size};
  for (const Unit* other : residents_) {
    if (other->entry.offset >= 0) {
      offsets.push_back(other->entry.offset + other->layout.bytes);
      offsets.push_back(other->entry.offset - size);
    }
  }
  const std::vector<const Unit*> cycle = cycle_after(unit);
  constexpr int64_t kImpossible = std::numeric_limits<int64_t>::max();
  int64_t best_offset = -1;
  int64_t best_cost = kImpossible;  // The greatest worth of a unit in the way.
  for (const int64_t offset : offsets) {
    int64_t cost = offset < 0 || offset + size > capacity_ ? kImpossible : -1;
    for (const Unit* other : residents_) {
      if (overlaps(other, offset)) {
        cost = std::max(cost, other->entry.pins == 0 && may_evict(*other) ? worth_of(*other, cycle)
                                                                          : kImpossible);
      }
    }
    if (cost < best_cost) {
      best_offset = offset;
      best_cost = cost;
    }
    if (best_cost < 0) {
      break;
    }
  }
  if (best_offset < 0) {
    return false;
  }
  for (Unit* other : std::vector(residents_)) {
    if (overlaps(other, best_offset)) {
      evict(*other);
    }
  }
  if (!arena_.defined()) {
    arena_ = allocate_lasting(capacity_, device_);
  }
  enter(unit, arena_.narrow(0, best_offset, size), best_offset);
  return true;
}

Unit* GatherCache::make_room(Unit& unit) {
  if (unit.entry.buffer.defined() ||
      admit(unit, [](const Unit& other) { return !other.entry.arriving; })) {
    return nullptr;
  }
  for (Unit* other : residents_) {
    if (other->entry.arriving) {
      return other;
    }
  }
  evict_unpinned();
  enter(unit, allocate_bytes(unit.layout.bytes, device_), -1);
  return nullptr;
}

void GatherCache::enter(Unit& unit, at::Tensor buffer, int64_t offset) {
  streams_.note(device_);
  unit.entry.buffer = std::move(buffer);
  unit.entry.offset = offset;
  unit.entry.generations.assign(unit.layout.members.size(), -1);
  unit.entry.dtypes.resize(unit.layout.members.size());
  unit.counters->add_gathered(unit.layout.bytes);
  residents_.push_back(&unit);
}

void GatherCache::evict(Unit& unit) {
  if (poisons_buffers() && !unit.entry.arriving) {
    streams_.overtake(device_);
    poison(unit.entry.buffer);
  }
  if (unit.entry.offset < 0) {
    streams_.record(unit.entry.buffer);
  }
  unit.entry.buffer.reset();
  unit.entry.unread = false;
  unit.counters->add_gathered(-unit.layout.bytes);
  std::erase(residents_, &unit);
  ++evictions_;
}

void GatherCache::evict_unpinned() {
  for (Unit* unit : std::vector(residents_)) {
    if (unit->entry.pins == 0 && !unit->entry.arriving) {
      evict(*unit);
    }
  }
}

void GatherCache::clear() {
  evict_unpinned();
  if (residents_.empty() && arena_.defined()) {
    streams_.record(arena_);
    arena_.reset();
  }
}

}  // namespace lazyshard
