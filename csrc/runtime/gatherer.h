#pragma once

#include "csrc/runtime/plan.h"
#include "csrc/runtime/window.h"
#include "csrc/tensor/cast_storage.h"
#include "csrc/transport/release_vote.h"
#include "csrc/transport/unplanned_lane.h"

namespace lazyshard {

// Decides what is gathered when, and on which lane. The Team's lock guards it.
class Gatherer {
 public:
  Gatherer(Channel& channel, PlannedLane& planned, UnplannedLane& unplanned, ReleaseVote& vote)
      : channel_(channel), planned_(planned), unplanned_(unplanned), vote_(vote) {}

  // Gives `storage` its data until the matching unpin. A `writable` pin is a private copy.
  void pin(ShardedStorage& storage, bool writable);
  void pin(CastStorage& cast);
  // `shard` is the storage's own, or for a cast its source's.
  void unpin(LazyStorage& storage, Shard& shard);
  // Brings a pinned copy up to date after a write.
  void refresh(ShardedStorage& storage);

  // The whole tensor in a new flat buffer.
  at::Tensor copy_of(Shard& shard);

  // Forgets what was cached of a shard that the user has edited through local_shard.
  void notice_edits(Shard& shard);

  // A fence calls these in order. The trace is the hash of what this rank used, if anything.
  std::optional<uint64_t> end_stretch();
  void keep_trace();
  void forget(const Unit& unit);
  void start_stretch(int64_t epoch, Phase phase);

  Phase phase() const { return phase_; }

 private:
  void note_use(Shard& shard);
  bool is_mapped(const Shard& shard) const;
  bool fits_window(const Shard& shard, c10::ScalarType dtype) const;
  void pin_unit(Unit& unit, const Shard& shard, c10::ScalarType dtype);
  void unpin_unit(Unit& unit);
  void prefetch_planned();
  bool try_prefetch(Unit& unit, int slot, std::span<const Unit* const> needed_sooner);
  void make_room(Unit& unit);
  void start_gather(Unit& unit, int slot);
  void await_arrival(Unit& unit);
  void fetch_into(Shard& shard, const at::Tensor& buffer);
  void count_mapped(Unit& unit);
  void count_received(const Shard& shard, c10::ScalarType dtype);
  Plan& plan() { return plans_[follows_backward_ ? 3 : static_cast<size_t>(phase_)]; }

  Channel& channel_;
  PlannedLane& planned_;
  UnplannedLane& unplanned_;
  ReleaseVote& vote_;

  Phase phase_ = Phase::kScope;
  // By phase; a scope's stays empty. A forward straight after a backward, as when accumulating,
  // finds its first units still in the window, so it has a plan of its own.
  std::array<Plan, 4> plans_;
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
