#pragma once

#include "csrc/runtime/context.h"

namespace lazyshard {

// Keeps a sharded storage or a lazy cast gathered for as long as it lives. A `writable` one is a
// scratch copy.
class Pin {
 public:
  explicit Pin(ShardedStorage& storage, bool writable = false)
      : Pin(storage, storage, storage.meta().dtype, writable) {}
  explicit Pin(CastStorage& cast, bool writable = false)
      : Pin(cast, cast.source(), cast.dtype, writable) {}
  Pin(Pin&&) noexcept = default;
  Pin& operator=(Pin&&) = delete;
  ~Pin() {
    if (storage_) {
      source_->context().unpin(*storage_, *source_);
    }
  }

  // Call it after an op. See ShardingContext::confirm_reads.
  void confirm() const {
    if (!storage_->device().is_cpu()) {
      source_->context().confirm_reads(had_failed_);
    }
  }

 private:
  Pin(PinnableStorage& storage, ShardedStorage& source, c10::ScalarType dtype, bool writable)
      : storage_(c10::intrusive_ptr<PinnableStorage>::reclaim_copy(&storage)),
        source_(c10::intrusive_ptr<ShardedStorage>::reclaim_copy(&source)),
        had_failed_(source.context().has_failed()) {
    source.context().pin(storage, source, dtype, writable);
  }

  c10::intrusive_ptr<PinnableStorage> storage_;
  c10::intrusive_ptr<ShardedStorage> source_;
  bool had_failed_;
};

// Gives `tensor` its own data if it is a lazy cast.
inline void make_cast_plain(const at::Tensor& tensor) {
  if (CastStorage* cast = CastStorage::of(tensor)) {
    cast->source().context().make_plain(*cast);
  }
}

}  // namespace lazyshard
