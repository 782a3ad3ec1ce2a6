#pragma once

#include <mutex>
#include <span>

#include "csrc/transport/message.h"

// Note [Versions and fences]
// Ranks create and write sharded tensors in the same order, so counting gives each tensor an id and
// a version that they all agree on. A read asks the owners for (id, version). An owner that is
// behind answers when it gets there. An owner that is ahead still has that version: a write goes to
// a copy and retires the old content.
//
// A fence is a meeting of all ranks, and ends an epoch. After it nobody needs an older version, so
// retired contents go, with the shards that every rank has freed. Inside a collective scope, which
// a fence opens, all ranks make the same reads; a write then goes in place unless the tensor has
// been read since.

namespace lazyshard {

// Every shard that this rank answers for. Safe to use from any thread.
class Ledger {
 public:
  struct Lookup {
    enum class State { kReady, kBeingWritten, kLater, kGone, kDiffers } state;
    Content content{};
    std::string name{};
  };

  // Gives a new shard its id.
  void add(const ShardPtr& shard, std::string_view op);

  // Between these two calls `now.data` may be written. `op` must outlive the epoch.
  void begin_write(std::span<Shard* const> shards, std::string_view op, bool in_place);
  void end_write(std::span<Shard* const> shards);

  void mark_read(Shard& shard);
  void release(Shard& shard);
  // Moves a shard's data to `home`. Only between fences, when nobody reads.
  void move_home(Shard& shard, at::Tensor home);

  // What a peer in `epoch` gets if it asks for `wanted`.
  Lookup find(int64_t epoch, const Wanted& wanted);

  // A rank's side of a fence: which shards it still holds, in id order, and what it wrote.
  struct Account {
    std::vector<bool> held;
    uint64_t digest;
    bool away_from_home;
  };
  Account open_fence();
  // Returns data to its homes, and forgets what is retired or held by no rank. A pause
  // leaves the homes alone, since the plan that reads them goes on.
  void settle(const std::vector<bool>& held_anywhere, bool pausing);
  void start_epoch();

  int64_t epoch() const { return epoch_; }
  int64_t writes() const { return writes_; }
  bool at_fence() const { return at_fence_; }
  bool empty();
  // This epoch's writes, one line each.
  std::vector<std::string> journal();

  // The freed shards that still take memory, and a way to drop them ahead of the next fence.
  std::vector<ShardPtr> freed();
  void drop(std::span<const ShardPtr> shards);

 private:
  struct Entry {
    std::string_view op;
    const Shard* shard;
  };

  void record(const Shard& shard, std::string_view op, uint64_t op_hash);

  std::mutex mutex_;
  std::vector<ShardPtr> shards_;
  std::vector<Entry> journal_;
  int64_t next_id_ = 0;
  uint64_t digest_ = 0;
  std::atomic<int64_t> epoch_ = 0;
  std::atomic<int64_t> writes_ = 0;
  std::atomic<bool> at_fence_ = false;
};

}  // namespace lazyshard
