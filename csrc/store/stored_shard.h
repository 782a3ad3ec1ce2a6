#pragma once

#include <atomic>

#include "csrc/store/lease.h"
#include "csrc/tensor/shard_meta.h"

namespace lazyshard {

// A shard's place in its history of writes. `history` hashes which writes those were and their
// operands, so ranks that made different ones do not read each other's data. See Note
// [Fingerprints].
struct Version {
  int64_t number = 0;
  uint64_t history = 0;
  bool operator==(const Version&) const = default;
};

// A shard's data at one version.
struct Snapshot {
  Version version;
  at::Tensor data;  // This rank's elements, flat.
  StreamPoint written;
  int64_t device_hashes = 0;  // How many the store had been given when it was written.
};

// One rank's part of one sharded tensor. It outlives the tensor, since peers may still read it.
//
// Only the store changes it, on the writer's thread, with both the context's lock and its own held.
// So the accessors are for that thread, or for a holder of either lock.
class StoredShard : public ShardMeta {
 public:
  // `data` is on the tensor's `device`, or on the host if it is offloaded.
  StoredShard(std::string name, ChunkLayout layout, at::Tensor data, c10::Device device)
      : ShardMeta{std::move(name), std::move(layout), data.scalar_type(), device,
                  data.device() != device},
        now_{{}, std::move(data), nullptr} {}

  int64_t id() const { return id_; }
  const Snapshot& snapshot() const { return now_; }
  const at::Tensor& data() const { return now_.data; }
  const Version& version() const { return now_.version; }
  // This rank's own count of changes. A copy from another generation is stale.
  int64_t generation() const { return generation_; }
  bool is_being_written() const { return writing_; }
  // True if no rank has written it since the last fence, so that every home is current.
  bool is_settled() const { return now_.version.number == settled_version_; }
  // A home is a fixed place to which the data returns at each fence.
  bool has_home() const { return home_.defined(); }
  bool is_at_home() const { return now_.data.is_same(home_); }
  // Whether the home has its values, though the data may be on loan elsewhere.
  bool is_home_current() const {
    return is_at_home() || (!loan_.expired() && home_generation_ == generation_);
  }
  // The whole tensor's 2-norm, while it is known.
  const std::optional<Statistic>& norm() const { return norm_; }
  // For any thread: whether this rank's tensor is gone.
  bool is_freed() const { return freed_; }

 private:
  friend class ShardStore;

  int64_t id_ = -1;
  Snapshot now_;
  std::vector<Snapshot> retired_;
  at::Tensor home_;
  std::weak_ptr<void> loan_;                  // While it lasts, `now_.data` stays where it is.
  std::vector<std::weak_ptr<Lease>> leases_;  // The context's lock alone guards these.
  int64_t home_generation_ = -1;
  int64_t settled_version_ = 0;
  uint64_t history_before_ = 0;  // Before the write that is going on.
  int64_t generation_ = 0;
  std::optional<Statistic> norm_;
  bool writing_ = false;
  bool read_ = false;       // A peer may still be reading `now_`, even inside a collective scope.
  bool temporary_ = false;  // Made in the current collective scope.
  std::atomic<bool> freed_ = false;
};

using StoredShardPtr = std::shared_ptr<StoredShard>;
using StoredShards = std::span<StoredShard* const>;

}  // namespace lazyshard
