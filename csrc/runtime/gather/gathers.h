#pragma once

#include "csrc/runtime/context_lock.h"
#include "csrc/runtime/epoch.h"
#include "csrc/runtime/gather/gather_cache.h"

namespace lazyshard {

// Starts transfers of parameters and waits for them. The context's lock guards it, and a reader
// gives that up while it waits.
class Gathers {
 public:
  Gathers(ContextLock& lock, Channel& channel, ShardClient& client, Transport& reads,
          const Epoch& epoch)
      : lock_(lock), channel_(channel), client_(client), reads_(reads), epoch_(epoch) {}

  // Whether the whole tensor can be read in place, in its unit's view of the homes.
  bool can_view(const Shard& shard) const;
  // Whether its unit's buffer can take it, for a reader that wants `dtype`.
  bool fits_cache(const Shard& shard, c10::ScalarType dtype) const;

  // The whole tensor in a new buffer, in shard order, by a one-sided read.
  at::Tensor read_alone(Shard& shard);
  std::vector<double> request_norms(std::span<Shard* const> shards, double order);

  // Brings the members that are missing or stale into the unit's buffer: as `slot` of the plan if
  // that is not -1 and the transport accepts, or else by a one-sided read.
  void start(Unit& unit, int slot);
  void await(Unit& unit);
  void await_all();
  // What is still arriving was prefetched in vain.
  void disown_prefetches();

  // Orders uses, for eviction and for the order of gradients.
  int64_t tick() { return ++clock_; }

 private:
  void count_received(const StoredShard& shard, c10::ScalarType dtype, Counters& counters) const;

  ContextLock& lock_;
  Channel& channel_;
  ShardClient& client_;
  Transport& reads_;
  const Epoch& epoch_;
  std::vector<Unit*> arriving_;
  int64_t clock_ = 0;
};

}  // namespace lazyshard
