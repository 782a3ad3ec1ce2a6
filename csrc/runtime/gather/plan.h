#pragma once

#include "csrc/runtime/gather/unit.h"

namespace lazyshard {

// The order in which a rank used units between two fences. When all ranks record the same, it
// becomes the plan for the next epoch of that phase.
class Plan {
 public:
  struct Step {
    Unit* unit;
    int slot;  // Its place among its transport's gathers; -1 if it was still in the cache.
  };

  void record(Unit& unit);
  // The last unit recorded had to be gathered.
  void record_gather();
  bool empty() const { return steps_.empty(); }
  // Covers the dtypes in which the gathered members are wanted.
  uint64_t hash() const;

  // Turns a record into a plan: numbers the slots, and makes the members travel as they are wanted.
  void fix();
  void forget(const Unit& unit);
  std::vector<const GatherLayout*> slots_of(const Transport& transport) const;
  // Where `unit` comes at `from` or soon after, if it does.
  std::optional<size_t> find(const Unit& unit, size_t from) const;
  std::span<const Step> steps() const { return steps_; }

 private:
  void number_slots();

  std::vector<Step> steps_;
  bool full_ = false;
};

}  // namespace lazyshard
