#pragma once

#include "csrc/runtime/gather/gathers.h"
#include "csrc/runtime/gather/plan.h"

namespace lazyshard {

// Brings units into their caches. It records the order in which ops read them, and runs ahead of
// the ops by the order of last time. The context's lock guards it.
class Prefetcher {
 public:
  Prefetcher(Gathers& gathers, Offers& offers, const Epoch& epoch)
      : gathers_(gathers), offers_(offers), epoch_(epoch) {}

  // Returns with the unit of `shard` pinned in its cache, and holding `shard` for a reader that
  // wants `dtype`. False if the cache cannot do that.
  bool acquire(Shard& shard, c10::ScalarType dtype);
  static void release(Unit& unit);

  // The program has been given `shard` to edit. It may do so after a step, and a gather that rides
  // on the step's fence would miss that.
  void stop_anticipating(const Shard& shard);

  // A fence calls these in order. The trace is the hash of what this rank used, if anything.
  std::optional<uint64_t> end_epoch();
  // At the end of a scope. If a forward came next last time, proposes its first gathers.
  void anticipate_forward();
  void keep_trace();
  void forget(const Unit& unit);
  void begin_epoch();

 private:
  std::optional<size_t> move_to(Unit& unit);
  void prefetch_planned(const Plan& plan, size_t step);
  bool try_prefetch(Unit& unit, std::optional<size_t> step,
                    std::span<const Unit* const> needed_sooner);
  size_t phase() const { return static_cast<size_t>(epoch_.phase); }
  Plan& plan() { return epoch_.follows_backward ? plans_.back() : plans_[phase()]; }

  Gathers& gathers_;
  Offers& offers_;
  const Epoch& epoch_;
  // By phase; a scope's stays empty. A forward that follows a backward finds its first units still
  // in the cache, so it has a plan of its own.
  std::array<Plan, 4> plans_;
  Plan trace_;
  std::vector<Unit*> lapped_;
  size_t cursor_ = 0;
  int64_t idle_fences_ = 0;            // Since a unit was last used,
  int64_t fences_before_forward_ = 0;  // and as many as there were when the last forward began.
  Unit* current_ = nullptr;
};

}  // namespace lazyshard
