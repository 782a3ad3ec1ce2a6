#include "csrc/runtime/window.h"

namespace lazyshard {

bool Window::admit(Unit& unit, c10::function_ref<bool(const Unit&)> may_evict) {
  const int64_t size = unit.parcel.bytes;
  const auto overlaps = [&](const Unit* other, int64_t place) {
    return other->place >= 0 && other->place < place + size &&
           place < other->place + other->parcel.bytes;
  };
  // The two ends come first: there, any two units that fit together by size also fit by place.
  std::vector<int64_t> places{0, capacity_ - size};
  for (const Unit* other : residents_) {
    if (other->place >= 0) {
      places.push_back(other->place + other->parcel.bytes);
      places.push_back(other->place - size);
    }
  }
  constexpr int64_t kImpossible = std::numeric_limits<int64_t>::max();
  int64_t best_place = -1;
  int64_t best_cost = kImpossible;  // When the freshest of the units in the way was last used.
  for (const int64_t place : places) {
    int64_t cost = place < 0 || place + size > capacity_ ? kImpossible : -1;
    for (const Unit* other : residents_) {
      if (overlaps(other, place)) {
        cost =
            std::max(cost, other->pins == 0 && may_evict(*other) ? other->last_use : kImpossible);
      }
    }
    if (cost < best_cost) {
      best_place = place;
      best_cost = cost;
    }
    if (best_cost < 0) {
      break;
    }
  }
  if (best_place < 0) {
    return false;
  }
  for (Unit* other : std::vector(residents_)) {
    if (overlaps(other, best_place)) {
      evict(*other);
    }
  }
  if (!arena_.defined()) {
    arena_ = allocate_(capacity_);
  }
  enter(unit, arena_.narrow(0, best_place, size), best_place);
  return true;
}

void Window::admit_outside(Unit& unit) {
  evict_unpinned();
  enter(unit, allocate_bytes(unit.parcel.bytes, device_), -1);
}

void Window::enter(Unit& unit, at::Tensor buffer, int64_t place) {
  streams_.note(device_);
  unit.buffer = std::move(buffer);
  unit.place = place;
  unit.editions.assign(unit.parcel.members.size(), -1);
  unit.dtypes.resize(unit.parcel.members.size());
  unit.counters->add_gathered(unit.parcel.bytes);
  residents_.push_back(&unit);
}

void Window::evict(Unit& unit) {
  if (poisons_buffers() && !unit.arriving) {
    streams_.overtake(device_);
    poison(unit.buffer);
  }
  if (unit.place < 0) {
    streams_.record(unit.buffer);
  }
  unit.buffer.reset();
  unit.unused = false;
  unit.counters->add_gathered(-unit.parcel.bytes);
  std::erase(residents_, &unit);
}

void Window::evict_unpinned() {
  for (Unit* unit : std::vector(residents_)) {
    if (unit->pins == 0 && !unit->arriving) {
      evict(*unit);
    }
  }
}

void Window::clear() {
  evict_unpinned();
  if (residents_.empty() && arena_.defined()) {
    streams_.record(arena_);
    arena_.reset();
  }
}

}  // namespace lazyshard
