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
    steps_.push_back({&unit, false});
  }
}

void Plan::record_gather() {
  if (!full_) {
    steps_.back().gathers = true;
  }
}

uint64_t Plan::hash() const {
  uint64_t hash = 0;
  for (const auto& [unit, gathers] : steps_) {
    hash = mix(mix(hash, unit->id), gathers ? 1 : 0);
    if (gathers) {
      for (size_t index = 0; index < unit->shards.size(); ++index) {
        hash = mix(hash, static_cast<uint64_t>(unit->wanted_dtype(index)));
      }
    }
  }
  return hash;
}

void Plan::forget(const Unit& unit) {
  std::erase_if(steps_, [&](const Step& step) { return step.unit == &unit; });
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
