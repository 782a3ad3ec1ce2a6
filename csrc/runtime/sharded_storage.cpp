#include "csrc/runtime/sharded_storage.h"

#include "csrc/runtime/runtime.h"
#include "csrc/tensor/geometry.h"
#include "csrc/util/hash.h"

namespace lazyshard {

ShardedStorage::ShardedStorage(std::shared_ptr<ShardingContext> context, ShardPtr shard)
    : PinnableStorage(shard->whole_bytes(), shard->device, shard->name),
      context_(std::move(context)),
      shard_(std::move(shard)) {}

void ShardedStorage::release_resources() {
  if (context_ != nullptr) {
    if (Runtime& runtime = context_->runtime(); !runtime.is_forked() && !is_plain()) {
      runtime.store.release(*shard_);  // After a fork, its lock may be held by nobody.
      runtime.privates.forget(*shard_);
    }
    context_.reset();
    shard_.reset();
  }
  values_.reset();
  LazyStorage::release_resources();
}

const ShardMeta& ShardedStorage::meta() const { return *shard_; }

const std::shared_ptr<Counters>& ShardedStorage::counters() const { return shard_->counters; }

bool ShardedStorage::is_stored_with(const ShardedStorage& other) const {
  return context_ == other.context_ && shard_->offloaded == other.shard_->offloaded;
}

bool ShardedStorage::is_split_like(const ShardedStorage& other) const {
  return is_stored_with(other) && shard_->layout.matches(other.shard_->layout);
}

bool ShardedStorage::is_in_unit() const { return shard_->gather.unit != nullptr; }

bool ShardedStorage::is_private() const { return shard_->is_private; }

void ShardedStorage::note_bag(int64_t count) const { shard_->bags.note(count); }

bool ShardedStorage::is_gradient() const { return shard_->average.is_gradient; }

c10::Storage ShardedStorage::leave_behind(at::Tensor values) {
  take_values(std::move(values));
  return {c10::make_intrusive<ShardedStorage>(context_, shard_)};
}

const at::Tensor& ShardedStorage::local_data() const { return shard_->data(); }

uint64_t ShardedStorage::value_hash() const { return mix(shard_->id(), shard_->version().history); }

bool is_whole_view(const at::Tensor& tensor) {
  const ShardedStorage* storage = ShardedStorage::of(tensor);
  return storage != nullptr && tensor.scalar_type() == storage->meta().dtype &&
         tensor.numel() == storage->meta().layout.numel() && tensor.storage_offset() == 0 &&
         tensor.is_non_overlapping_and_dense() && !tensor.is_conj() && !tensor.is_neg();
}

bool is_laid_out_like(const at::Tensor& tensor, const at::Tensor& sharded) {
  return is_whole_view(tensor) && same_geometry(tensor, sharded) &&
         ShardedStorage::of(tensor)->is_split_like(*ShardedStorage::of(sharded));
}

bool lines_up(const at::Tensor& tensor, const at::Tensor& sharded) {
  return is_laid_out_like(tensor, sharded) && !ShardedStorage::of(tensor)->is_private();
}

ShardedStorage& sharded_storage(const at::Tensor& tensor, const char* function) {
  ShardedStorage* storage = ShardedStorage::of(tensor);
  TORCH_CHECK_VALUE(storage != nullptr, "lazyshard: ", function,
                    " takes a sharded tensor. Check with is_sharded first.");
  return *storage;
}

}  // namespace lazyshard
