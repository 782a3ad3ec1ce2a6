#pragma once

#include <mutex>
#include <span>

#include "csrc/tensor/fingerprint.h"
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
  void add(const ShardPtr& shard, std::string_view op, const Operands& operands, size_t item);

  // Between these two calls `now.data` may be written. `op` must outlive the epoch.
  void begin_write(std::span<Shard* const> shards, std::string_view op, bool in_place,
                   const Operands& operands = Operands());
  void end_write(std::span<Shard* const> shards);
  // Between them: the write has raised an error, perhaps on this rank alone.
  void fail_write(std::span<Shard* const> shards);

  // Something of `shard` that is no write, and that the next meeting compares all the same.
  void remark(const Shard& shard, std::string_view what, uint64_t value);
  // The hash of the operands on a device that led to `contents` and that no fence has compared. It
  // waits for the device.
  uint64_t device_hash(std::span<const Content> contents);
  // When the last of those will be on the host; null if there are none. A fence that has waited for
  // that may compare them.
  StreamPoint last_device_hash() const;
  void remark_device_hashes();

  // Makes every gathered copy and known norm stale.
  void forget_caches();

  void mark_read(Shard& shard);
  void release(Shard& shard);
  // Moves a shard's data to `home`. Only between fences, when nobody reads.
  void move_home(Shard& shard, at::Tensor home);

  // What a peer in `epoch` gets if it asks for `wanted`.
  Lookup find(int64_t epoch, const Wanted& wanted);

  // A rank's side of a fence: which shards it still holds, in id order, and what it wrote.
  struct Account {
    std::vector<bool> held;
    bool away_from_home;
  };
  Account open_fence();
  // Returns data to its homes, and forgets what is retired or held by no rank. A pause
  // leaves the homes alone, since the plan that reads them goes on.
  void settle(const std::vector<bool>& held_anywhere, bool pausing);
  void start_epoch();

  int64_t epoch() const { return epoch_; }
  int64_t writes() const { return writes_; }
  // Of this epoch's writes, and of the values that they have left.
  uint64_t digest();
  bool empty();

  // A meeting is a fence, or any other wait for all ranks during which this one writes nothing.
  void reach_meeting() { at_meeting_ = true; }
  void pass_meeting();
  bool at_meeting() const { return at_meeting_; }
  int64_t meetings() const { return meetings_; }

  void set_in_scope(bool in_scope) { in_scope_ = in_scope; }
  bool in_scope() const { return in_scope_; }
  // What to tell a user whose ranks have made different writes, and used different operands.
  std::string advice_on_writes() const;
  static constexpr std::string_view kAdviceOnValues =
      "Each rank stores a part of a sharded tensor, so all must write the same values. First "
      "broadcast or all-reduce what differs (a tensor, a gradient, a learning rate, a seed), or "
      "pass the parameter in `ignore`.";

  // This epoch's writes, one line each. A tab and the hash of its operands end each line.
  std::vector<std::string> journal();

  // The freed shards that still take memory, and a way to drop them ahead of the next fence.
  std::vector<ShardPtr> freed();
  void drop(std::span<const ShardPtr> shards);

 private:
  struct Entry {
    std::string_view op;
    const Shard* shard;
    uint64_t operands;
    bool replaces = false;
  };
  struct DeviceHash {
    std::string_view op;
    ShardPtr shard;
    at::Tensor bytes;  // On the host, once `copied` is reached.
    StreamPoint copied;
  };

  void record(const Shard& shard, std::string_view op, uint64_t op_hash, uint64_t operands,
              bool replaces = false);
  void set_history(Shard& shard, uint64_t history);
  void copy_device_hash(const Shard& shard, std::string_view op, const Operands& operands);
  std::vector<ShardPtr>::iterator place_of(int64_t id);

  std::mutex mutex_;
  std::vector<ShardPtr> shards_;
  std::vector<Entry> journal_;
  std::vector<DeviceHash> device_hashes_;
  int64_t compared_hashes_ = 0;  // How many came before those.
  bool comparing_ = false;
  int64_t next_id_ = 0;
  uint64_t digest_ = 0;     // Of this epoch's ops and remarks,
  uint64_t histories_ = 0;  // and of every shard's history as it stands.
  std::atomic<int64_t> epoch_ = 0;
  std::atomic<int64_t> writes_ = 0;
  std::atomic<int64_t> meetings_ = 0;
  std::atomic<bool> at_meeting_ = false;
  std::atomic<bool> in_scope_ = false;
};

}  // namespace lazyshard
