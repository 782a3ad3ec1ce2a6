#include "csrc/runtime/gather/plan.h"

#include "csrc/util/hash.h"

namespace lazyshard {
namespace {

constexpr size_t kMaxSteps = 1 << 16;  // An inference loop may never reach a fence.
constexpr size_t kMaxSkip = 8;

}  // namespace

void Plan::record(Unit& unit) {
  full_ = steps_.size() == kMaxSteps;
  if (!full_) {
    steps_.push_back({&unit, -1});
  }
}

void Plan::record_gather() {
  if (!full_) {
    steps_.back().slot = 0;
  }
}

uint64_t Plan::hash() const {
  uint64_t hash = 0;
  for (const auto& [unit, slot] : steps_) {
    hash = mix(mix(hash, unit->id), slot);
    if (slot >= 0) {
      for (size_t index = 0; index < unit->shards.size(); ++index) {
        hash = mix(hash, static_cast<uint64_t>(unit->wanted_dtype(index)));
      }
    }
  }
  return hash;
}

void Plan::fix() {
  number_slots();
  std::vector<c10::ScalarType> dtypes;
  for (const auto& [unit, slot] : steps_) {
    if (slot >= 0) {
      dtypes.clear();
      for (size_t index = 0; index < unit->shards.size(); ++index) {
        dtypes.push_back(unit->wanted_dtype(index));
      }
      unit->layout.send_as(dtypes);
    }
  }
}

void Plan::forget(const Unit& unit) {
  std::erase_if(steps_, [&](const Step& step) { return step.unit == &unit; });
  number_slots();
}

void Plan::number_slots() {
  std::map<const Transport*, int> counts;
  for (auto& [unit, slot] : steps_) {
    if (slot >= 0) {
      slot = counts[unit->transport]++;
    }
  }
}

std::vector<const GatherLayout*> Plan::slots_of(const Transport& transport) const {
  std::vector<const GatherLayout*> slots;
  for (const auto& [unit, slot] : steps_) {
    if (slot >= 0 && unit->transport == &transport) {
      slots.push_back(&unit->layout);
    }
  }
  return slots;
}

std::optional<size_t> Plan::find(const Unit& unit, size_t from) const {
  for (size_t index = from; index < std::min(steps_.size(), from + kMaxSkip); ++index) {
    if (steps_[index].unit == &unit) {
      return index;
    }
  }
  return std::nullopt;
}

}  // namespace lazyshard
