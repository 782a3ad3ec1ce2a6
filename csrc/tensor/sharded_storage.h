#pragma once

#include "csrc/tensor/lazy_storage.h"
#include "csrc/tensor/shard.h"

namespace lazyshard {

// Whoever answers for a shard towards the other ranks.
class ShardOwner {
 public:
  virtual ~ShardOwner() = default;
  // This rank's number in the whole job, for messages.
  virtual int job_rank() const = 0;
  virtual void release(Shard& shard) noexcept = 0;
};

// The storage of a tensor of which this rank has one shard.
class ShardedStorage final : public LazyStorage {
 public:
  ShardedStorage(std::shared_ptr<ShardOwner> owner, ShardPtr shard)
      : LazyStorage(shard->whole_bytes(), shard->device, shard->name),
        owner_(std::move(owner)),
        shard_(std::move(shard)) {}
  ~ShardedStorage() override { ShardedStorage::release_resources(); }

  void release_resources() override {
    if (owner_ != nullptr) {
      owner_->release(*shard_);
      owner_.reset();
      shard_.reset();
    }
    LazyStorage::release_resources();
  }

  // Null unless `tensor` is sharded.
  static ShardedStorage* of(const at::TensorBase& tensor) {
    return storage_of<ShardedStorage>(tensor);
  }

  // True if each rank has the same elements of both, in the same kind of memory.
  bool is_split_like(const ShardedStorage& other) const {
    return owner_ == other.owner_ && shard_->offloaded == other.shard_->offloaded &&
           shard_->layout.matches(other.shard_->layout);
  }

  ShardOwner& owner() const { return *owner_; }
  Shard& shard() const { return *shard_; }
  const ShardPtr& shared_shard() const { return shard_; }

 private:
  std::shared_ptr<ShardOwner> owner_;
  ShardPtr shard_;
};

}  // namespace lazyshard
