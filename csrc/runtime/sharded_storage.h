#pragma once

#include <thread>

#include "csrc/device/streams.h"
#include "csrc/runtime/counters.h"
#include "csrc/tensor/lazy_storage.h"
#include "csrc/tensor/shard_meta.h"

namespace lazyshard {

class ShardingContext;
struct Shard;  // Opaque outside the runtime.
struct Unit;

// A lazy storage, and what holds its attached data in place.
class PinnableStorage : public LazyStorage {
 protected:
  using LazyStorage::LazyStorage;

 private:
  friend class Pins;

  // The context's lock guards these.
  int pins_ = 0;
  Unit* unit_ = nullptr;  // The data is in the gather cache,
  at::Tensor copy_;       // or in a buffer of its own. With neither, it is a view of the homes.
  int64_t generation_ = 0;
  std::thread::id holder_;  // The thread that may have raw pointers into `copy_`.
  StreamUses streams_;
};

// The storage of a tensor of which this rank has one shard.
class ShardedStorage final : public PinnableStorage {
 public:
  ShardedStorage(std::shared_ptr<ShardingContext> context, std::shared_ptr<Shard> shard);
  ~ShardedStorage() override { ShardedStorage::release_resources(); }
  void release_resources() override;

  // Null unless `tensor` is sharded.
  static ShardedStorage* of(const at::TensorBase& tensor) {
    auto* storage = storage_of<ShardedStorage>(tensor);
    return storage != nullptr && !storage->is_plain() ? storage : nullptr;
  }

  ShardingContext& context() const { return *context_; }
  const ShardMeta& meta() const;
  const std::shared_ptr<Counters>& counters() const;
  // True if both have one context and one kind of memory, so that one kernel can take both shards.
  bool is_stored_with(const ShardedStorage& other) const;
  // True if, besides, each rank has the same elements of both.
  bool is_split_like(const ShardedStorage& other) const;
  // True if it is a parameter of a model, and gathered with its neighbours.
  bool is_in_unit() const;

  // See Note [Private tensors].
  bool is_private() const;
  bool is_gradient() const;

  // An `embedding_bag` looks up so many of its rows. See Note [Row gradients].
  void note_bag(int64_t count) const;

  // For the writer's thread. This storage becomes a plain one with `values`, for the tensors that
  // still show it, and the result takes over the shard.
  c10::Storage leave_behind(at::Tensor values);
  // The same thread. Each comes to show the other's shard, which must be split like its own.
  void swap_shards(ShardedStorage& other) { shard_.swap(other.shard_); }

  // For the writer's thread. This rank's elements, to be changed only inside
  // ShardingContext::write.
  const at::Tensor& local_data() const;
  // For the writer's thread. Equal on all ranks if they have written the same values to it.
  uint64_t value_hash() const;

  Shard& shard() const { return *shard_; }
  const std::shared_ptr<Shard>& shared_shard() const { return shard_; }

 private:
  std::shared_ptr<ShardingContext> context_;
  std::shared_ptr<Shard> shard_;
};

// True if `tensor` is sharded and shows every element of its storage exactly once, unchanged.
// Only then does an elementwise op on it equal that op on the shards.
bool is_whole_view(const at::Tensor& tensor);

// True if `tensor` is a whole view of which each rank has the same elements as of `sharded`.
bool is_laid_out_like(const at::Tensor& tensor, const at::Tensor& sharded);
// True if, besides, its shards hold its value: it is not private.
bool lines_up(const at::Tensor& tensor, const at::Tensor& sharded);

// Throws a ValueError that names `function` unless `tensor` is sharded.
ShardedStorage& sharded_storage(const at::Tensor& tensor, const char* function);

}  // namespace lazyshard
