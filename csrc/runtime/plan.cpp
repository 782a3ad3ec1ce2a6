#include "csrc/runtime/plan.h"

#include "csrc/tensor/hash.h"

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
  if (!full_ && steps_.back().slot < 0) {
    steps_.back().slot = slot_count_++;
  }
}

void Plan::forget(const Unit& unit) {
  std::erase_if(steps_, [&](const Step& step) { return step.unit == &unit; });
  slot_count_ = 0;
  for (Step& step : steps_) {
    step.slot = step.slot < 0 ? -1 : slot_count_++;
  }
}

uint64_t Plan::hash() const {
  uint64_t hash = 0;
  for (const Step& step : steps_) {
    hash = mix(mix(hash, step.unit->id), step.slot);
    for (size_t seat = 0; step.slot >= 0 && seat < step.unit->parcel.members.size(); ++seat) {
      hash = mix(hash, static_cast<uint64_t>(step.unit->parcel.members[seat].wanted()));
    }
  }
  return hash;
}

void Plan::fix_dtypes() const {
  std::vector<c10::ScalarType> dtypes;
  for (const Step& step : steps_) {
    if (step.slot >= 0) {
      dtypes.clear();
      for (const Parcel::Member& member : step.unit->parcel.members) {
        dtypes.push_back(member.wanted());
      }
      step.unit->parcel.send_as(dtypes);
    }
  }
}

std::vector<PlannedLane::Slot> Plan::slots() const {
  std::vector<PlannedLane::Slot> slots;
  for (const Step& step : steps_) {
    if (step.slot >= 0) {
      slots.push_back({&step.unit->parcel, step.unit->collectives});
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
