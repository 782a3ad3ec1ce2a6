#pragma once

#include "csrc/runtime/sharded_storage.h"

// Note [Lazy casts]
// Autocast casts each weight, caches the result, and autograd saves it, so eager casts would keep
// the whole model alive in low precision. A lazy cast holds only its source, and is gathered and
// cast whenever an op reads it. It belongs to one rank, like the plain tensor that it stands for:
// before it or its source is written, it takes a buffer of its own and becomes that plain tensor.
//
// The casts that mixed precision puts in a forward stand for the parameters themselves. They follow
// their source when it is written, and cannot be written.
//
// A parameter that ops read through casts alone travels in the casts' dtype.

namespace lazyshard {

class CastStorage final : public PinnableStorage {
 public:
  CastStorage(ShardedStorage& source, c10::ScalarType dtype, bool follows)
      : PinnableStorage(source.meta().layout.numel() * size_of(dtype), source.device(),
                        "a cast of " + source.meta().name),
        dtype(dtype),
        follows(follows),
        source_(c10::intrusive_ptr<ShardedStorage>::reclaim_copy(&source)) {}

  void release_resources() override {
    source_.reset();
    values_.reset();
    LazyStorage::release_resources();
  }

  // Null unless `tensor` is a cast that is still lazy.
  static CastStorage* of(const at::TensorBase& tensor) {
    auto* storage = storage_of<CastStorage>(tensor);
    return storage != nullptr && !storage->is_plain() ? storage : nullptr;
  }

  ShardedStorage& source() const { return *source_; }

  void become_plain(at::Tensor values) {
    take_values(std::move(values));
    source_.reset();
  }

  const c10::ScalarType dtype;
  const bool follows;

 private:
  c10::intrusive_ptr<ShardedStorage> source_;
};

// The storage of a sharded tensor, or of what a lazy cast is a cast of. Null for any other.
inline ShardedStorage* source_of(const at::TensorBase& tensor) {
  const CastStorage* cast = CastStorage::of(tensor);
  return cast != nullptr ? &cast->source() : ShardedStorage::of(tensor);
}

}  // namespace lazyshard
