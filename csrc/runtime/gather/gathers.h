#pragma once

#include "csrc/runtime/context_lock.h"
#include "csrc/runtime/epoch.h"
#include "csrc/runtime/gather/gather_cache.h"
#include "csrc/transport/factory.h"

namespace lazyshard {

// Starts transfers of whole tensors and waits for them. It takes the first way that is open: a copy
// from the homes, an offer to gather together, or a request. The context's lock guards it, and a
// reader gives that up while it waits.
class Gathers {
 public:
  // `in_step` says whether the other ranks are likely to make the calling thread's reads too.
  Gathers(ContextLock& lock, Channel& channel, ShardClient& client,
          const TransportFactory& transports, const Epoch& epoch, std::function<bool()> in_step)
      : lock_(lock),
        channel_(channel),
        client_(client),
        transports_(transports),
        epoch_(epoch),
        in_step_(std::move(in_step)) {}

  // A wait that was given up, or that a signal handler has paused, leaves the offers and the cache
  // in the middle of a change. A request needs neither.
  bool must_request() const;
  // Whether the whole tensor can be read in place, in its unit's view of the homes.
  bool can_view(const Shard& shard) const;
  // Whether this rank can copy it from the homes by itself.
  bool can_pull(const Shard& shard) const;
  // Whether its unit's buffer can take it, for a reader that wants `dtype`.
  bool fits_cache(const Shard& shard, c10::ScalarType dtype) const;

  // The whole tensor in a new buffer, in shard order. If the program `keeps` it, the host makes
  // sure that no failure has left it stale.
  at::Tensor read_alone(Shard& shard, bool keeps);
  // Those ranges of it, end to end in a new flat tensor.
  at::Tensor read_ranges(Shard& shard, c10::ArrayRef<ElementRange> ranges, int64_t count);
  // What its shards hold, flat and in memory order, by a request. That works inside a fence too.
  at::Tensor request_whole(Shard& shard);
  std::vector<double> request_norms(std::span<Shard* const> shards, double order);

  // Brings the members that are missing or stale into the unit's buffer.
  // `step` is its place in the plan, if the plan expects this gather. Those that are read in rows
  // are left out, unless one is `needed`.
  void start(Unit& unit, std::optional<size_t> step, const Shard* needed = nullptr);
  // If no op has pinned the unit, a gather that is yet to be launched is dropped.
  void await(Unit& unit);
  void await_all();
  // What is still arriving was prefetched in vain.
  void disown_prefetches();
  // It rides on a fence, and counts for the forward that next comes to its unit.
  void note_riders();
  void count_rider(Unit& unit);

  // Orders uses, for eviction and for the order of gradients.
  int64_t tick() { return ++clock_; }

 private:
  TransferPtr try_offer(Transport& transport, int64_t weight, std::span<const ReadTarget> targets,
                        const at::Tensor& out);
  TransferPtr ask_owners(std::span<const ReadTarget> targets, const at::Tensor& out,
                         Counters& counters);
  static void note_contents(CacheEntry& entry, bool are_valid);
  void count(std::span<const ReadTarget> targets, bool is_request, Counters& counters) const;

  ContextLock& lock_;
  Channel& channel_;
  ShardClient& client_;
  const TransportFactory& transports_;
  const Epoch& epoch_;
  const std::function<bool()> in_step_;
  std::vector<Unit*> arriving_;
  int64_t clock_ = 0;
};

}  // namespace lazyshard
