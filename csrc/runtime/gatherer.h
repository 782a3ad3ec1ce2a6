#pragma once

#include "csrc/runtime/plan.h"
#include "csrc/runtime/team_lock.h"
#include "csrc/runtime/window.h"
#include "csrc/tensor/sharded_storage.h"
#include "csrc/transport/release_vote.h"
#include "csrc/transport/unplanned_lane.h"

namespace lazyshard {

// Decides what is gathered when, and on which lane. The Team's lock guards it.
class Gatherer {
 public:
  Gatherer(TeamLock& lock, Channel& channel, PlannedLane& planned, UnplannedLane& unplanned,
           ReleaseVote& vote)
      : lock_(lock), channel_(channel), planned_(planned), unplanned_(unplanned), vote_(vote) {}

  // Gives `storage` the elements of `shard`, as `dtype`, until the matching unpin. A `writable` pin
  // is a private copy.
  void pin(LazyStorage& storage, Shard& shard, c10::ScalarType dtype, bool writable);
  void unpin(LazyStorage& storage, Shard& shard);
  // Gives a pinned storage a copy of its own, with the present values.
  void refresh(LazyStorage& storage, Shard& shard, c10::ScalarType dtype);

  // The whole tensor in a new flat buffer, in memory order.
  at::Tensor copy_of(Shard& shard);

  // Whether a read finds all of `shard` on this rank, at an address that it keeps.
  bool stays_in_place(const Shard& shard) const { return channel_.size() == 1 && is_mapped(shard); }

  // Waits for every gather that this rank has started.
  void finish_arrivals();
  // While paused, reads are as in a scope, and the plan keeps its place.
  void set_paused(bool paused) { paused_ = paused; }

  // A fence calls these in order. The trace is the hash of what this rank used, if anything.
  std::optional<uint64_t> end_stretch();
  void keep_trace();
  void forget(const Unit& unit);
  void start_stretch(int64_t epoch, Phase phase);

  Phase phase() const { return phase_; }

 private:
  // Where a whole tensor is, in shard order.
  struct Source {
    std::byte* data;
    c10::ScalarType dtype;
    Unit* unit = nullptr;  // Pinned, if it is in the window.
    at::Tensor own{};      // Defined if it is in a buffer of its own.
  };

  void attach(LazyStorage& storage, Shard& shard, c10::ScalarType dtype, bool writable);
  void note_use(Shard& shard);
  bool in_scope() const { return phase_ == Phase::kScope || paused_; }
  bool must_request() const;
  Source find(Shard& shard, c10::ScalarType dtype);
  Source in_mapping(const Shard& shard) const;
  Source fetch(Shard& shard);
  at::Tensor copy_from(const Source& source, const Shard& shard, c10::ScalarType dtype);
  bool is_mapped(const Shard& shard) const;
  bool fits_window(const Shard& shard, c10::ScalarType dtype) const;
  std::optional<size_t> move_to(Unit& unit);
  bool pin_unit(Unit& unit, Shard& shard, c10::ScalarType dtype);
  void unpin_unit(Unit& unit);
  void prefetch_planned();
  bool try_prefetch(Unit& unit, int slot, std::span<const Unit* const> needed_sooner);
  Unit* make_room(Unit& unit);
  void start_gather(Unit& unit, int slot);
  void await_arrival(Unit& unit);
  void count_mapped(Unit& unit);
  void count_received(const Shard& shard, c10::ScalarType dtype);
  Plan& plan() { return plans_[follows_backward_ ? 3 : static_cast<size_t>(phase_)]; }

  TeamLock& lock_;
  Channel& channel_;
  PlannedLane& planned_;
  UnplannedLane& unplanned_;
  ReleaseVote& vote_;

  Phase phase_ = Phase::kScope;
  // By phase; a scope's stays empty. A forward straight after a backward, as when accumulating,
  // finds its first units still in the window, so it has a plan of its own.
  std::array<Plan, 4> plans_;
  bool paused_ = false;
  bool follows_backward_ = false;
  Plan trace_;
  size_t cursor_ = 0;
  Unit* current_ = nullptr;
  Unit* mapped_ = nullptr;
  std::vector<Unit*> arriving_;
  int64_t clock_ = 0;
  bool voted_ = false;
};

}  // namespace lazyshard
