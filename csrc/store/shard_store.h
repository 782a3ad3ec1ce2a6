#pragma once

#include <mutex>
#include <span>

#include "csrc/control/write_log.h"
#include "csrc/store/stored_shard.h"
#include "csrc/tensor/fingerprint.h"

// Note [Versions and fences]
// Ranks create and write shards in the same order (see Note [Private tensors] for the rest), so
// counting gives each tensor an id and a version that they all agree on. A read asks the owners for
// (id, version). An owner that is behind answers when it gets there. An owner that is ahead still
// has that version: a write goes to a copy and retires the old snapshot.
//
// A fence is a barrier that ends an epoch. After it nobody needs an older version, so retired
// snapshots go, with the shards that every rank has freed. Inside a collective scope, which a fence
// opens, all ranks make the same reads; a write then goes in place unless the tensor has been read
// since.

namespace lazyshard {

// Every shard that this rank answers for. Safe to use from any thread.
//
// While peers may read, it gives a device no work under its lock. That work could wait behind a
// collective which a peer joins only once this rank has answered its read.
class ShardStore final : public WriteLog {
 public:
  struct Lookup {
    enum class State { kReady, kBeingWritten, kLater, kGone, kDiffers } state;
    Snapshot snapshot{};
    std::string name{};  // Empty if this rank has yet to make it.
  };

  // Gives a new shard its id. A `temporary` one's memory goes with its tensor, if no peer read it.
  void add(const StoredShardPtr& shard, bool temporary, std::string_view op,
           const OperandHashes& operands, size_t item);

  // Between these two calls the shards' data may be written. `op` must outlive the epoch.
  void begin_write(StoredShards shards, std::string_view op, bool in_place,
                   const OperandHashes& operands = OperandHashes());
  // The same for a write that has been made already, after copy_leases_out.
  void begin_version(StoredShards shards, std::string_view op, bool in_place,
                     const OperandHashes& operands = OperandHashes());
  void end_write(StoredShards shards);
  // Between them: the write has raised an error, perhaps on this rank alone.
  void fail_write(StoredShards shards);

  // Something of `shard` that is no write, and that the next barrier compares all the same.
  void expect_alike(const StoredShard& shard, std::string_view what, uint64_t value);
  // The hash of the operands on a device that led to `snapshots` and that no fence has compared. It
  // waits for the device.
  uint64_t device_hash(std::span<const Snapshot> snapshots);
  // When the last of those will be on the host; null if there are none. A fence that has waited for
  // that may add them to the digest.
  StreamPoint last_device_hash() const;
  void digest_device_hashes();

  void set_norm(StoredShard& shard, Statistic norm);
  // Makes every gathered copy and known norm stale.
  void invalidate_caches();
  // The same for one shard, whose data stays as it is.
  void invalidate(StoredShard& shard);

  void mark_read(StoredShard& shard);
  void release(StoredShard& shard);
  // Moves a shard's data to `home`. Only between fences, when nobody reads.
  void move_home(StoredShard& shard, at::Tensor home);

  // Moves a shard's data out of its home until the result is dropped, so that it may be edited
  // while peers copy from there. Fences copy the edits home.
  std::shared_ptr<void> lend(StoredShard& shard);

  // See Note [Leases]. A write copies them out by itself.
  static std::shared_ptr<Lease> lease(StoredShard& shard);
  static void copy_leases_out(StoredShard& shard);

  // What a peer in `epoch` gets if it asks for that version of that shard.
  Lookup find(int64_t epoch, int64_t id, Version version);

  // A rank's side of a fence.
  struct Holdings {
    std::vector<bool> held;  // Whether it still has each shard's tensor, in id order.
    bool away_from_home;     // Some shard is not at its home,
    bool unsettled;          // or has at least been written since the last fence.
  };
  Holdings holdings();
  // In id order.
  std::vector<StoredShardPtr> shards();
  // Returns data to its homes, and forgets what is retired or held by no rank. A pause leaves the
  // homes alone, since the backward that reads them goes on.
  void settle(const std::vector<bool>& held_anywhere, bool pausing);
  void start_epoch();

  int64_t epoch() const { return epoch_; }
  int64_t writes() const override { return writes_; }
  std::vector<std::string> journal() override;
  // Of this epoch's writes, and of the values that they have left.
  uint64_t digest();
  bool empty();

  // A barrier is a fence, or any other wait for all ranks during which this one writes nothing.
  void reach_barrier() { at_barrier_ = true; }
  void pass_barrier();
  bool at_barrier() const { return at_barrier_; }
  int64_t barriers() const { return barriers_; }

  // The freed shards that still take memory, and a way to drop them ahead of the next fence.
  std::vector<StoredShardPtr> freed();
  void drop(std::span<const StoredShardPtr> shards);

 private:
  struct Entry {
    std::string_view op;
    const StoredShard* shard;
    uint64_t operands;
    bool replaces = false;
  };
  struct DeviceHash {
    std::string_view op;
    StoredShardPtr shard;
    at::Tensor bytes;  // On the host, once `copied` is reached.
    StreamPoint copied;
  };

  static void return_home(StoredShard& shard);
  void record(const StoredShard& shard, std::string_view op, uint64_t op_hash, uint64_t operands,
              bool replaces = false);
  void set_history(StoredShard& shard, uint64_t history);
  static DeviceHash copy_to_host(std::string_view op, const OperandHashes& operands);
  void add_device_hash(DeviceHash hash, const StoredShard& shard);
  static std::vector<at::Tensor> copy_before_write(StoredShards shards, bool in_place,
                                                   std::unique_lock<std::mutex>& lock);
  std::vector<StoredShardPtr>::iterator place_of(int64_t id);

  std::mutex mutex_;
  std::vector<StoredShardPtr> shards_;
  std::vector<Entry> journal_;
  std::vector<DeviceHash> device_hashes_;
  int64_t compared_hashes_ = 0;              // How many came before those.
  std::vector<uint64_t> running_hashes_{0};  // Of none, one and more of them, as far as is known.
  bool comparing_ = false;
  int64_t next_id_ = 0;
  uint64_t digest_ = 0;     // Of this epoch's ops and what must be alike,
  uint64_t histories_ = 0;  // and of every shard's history as it stands.
  std::atomic<int64_t> epoch_ = 0;
  std::atomic<int64_t> writes_ = 0;
  std::atomic<int64_t> barriers_ = 0;
  std::atomic<bool> at_barrier_ = false;
};

}  // namespace lazyshard
