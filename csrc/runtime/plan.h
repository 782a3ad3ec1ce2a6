#pragma once

#include "csrc/runtime/unit.h"
#include "csrc/transport/planned_lane.h"

namespace lazyshard {

// The order in which a rank used units between two fences. When all ranks record the same, it
// becomes the plan for the next stretch of that phase.
class Plan {
 public:
  struct Step {
    Unit* unit;
    int slot;  // -1 if the unit was still in the window.
  };

  void record(Unit& unit);
  // The last unit recorded had to be gathered.
  void record_gather();
  void forget(const Unit& unit);

  bool empty() const { return steps_.empty(); }
  // Covers the dtypes in which the gathered members are wanted; fix_dtypes() makes them travel so.
  uint64_t hash() const;
  void fix_dtypes() const;
  std::vector<PlannedLane::Slot> slots() const;

  // Where `unit` comes at `from` or soon after, if it does.
  std::optional<size_t> find(const Unit& unit, size_t from) const;
  std::span<const Step> steps() const { return steps_; }

 private:
  std::vector<Step> steps_;
  int slot_count_ = 0;
  bool full_ = false;
};

}  // namespace lazyshard
