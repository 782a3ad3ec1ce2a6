#pragma once

#include "csrc/runtime/gather/unit.h"

namespace lazyshard {

// The order in which a rank used units between two fences. When all ranks record the same, it
// becomes the plan for the next epoch of that phase, and says what to gather early.
class Plan {
 public:
  struct Step {
    Unit* unit;
    bool gathers;  // Or it was still in the cache.
  };

  void record(Unit& unit);
  // The last unit recorded had to be gathered.
  void record_gather();
  bool empty() const { return steps_.empty(); }
  // Covers the dtypes in which the gathered members are wanted.
  uint64_t hash() const;

  void forget(const Unit& unit);
  // Where `unit` comes at `from` or soon after, if it does.
  std::optional<size_t> find(const Unit& unit, size_t from) const;
  std::span<const Step> steps() const { return steps_; }

 private:
  std::vector<Step> steps_;
  bool full_ = false;
};

}  // namespace lazyshard
