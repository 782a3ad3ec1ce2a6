#pragma once

#include "csrc/runtime/team.h"

namespace lazyshard {

// Keeps a storage gathered for as long as it lives.
class Pin {
 public:
  explicit Pin(ShardedStorage& storage, bool writable = false)
      : storage_(c10::intrusive_ptr<ShardedStorage>::reclaim_copy(&storage)) {
    Team::of(storage).pin(storage, writable);
  }
  Pin(Pin&&) noexcept = default;
  Pin& operator=(Pin&&) = delete;
  ~Pin() {
    if (storage_) {
      Team::of(*storage_).unpin(*storage_, storage_->shard());
    }
  }

 private:
  c10::intrusive_ptr<ShardedStorage> storage_;
};

// The same for a lazy cast.
class CastPin {
 public:
  explicit CastPin(CastStorage& cast)
      : cast_(c10::intrusive_ptr<CastStorage>::reclaim_copy(&cast)),
        source_(c10::intrusive_ptr<ShardedStorage>::reclaim_copy(&cast.source())) {
    Team::of(*source_).pin(cast);
  }
  CastPin(CastPin&&) noexcept = default;
  CastPin& operator=(CastPin&&) = delete;
  ~CastPin() {
    if (cast_) {
      Team::of(*source_).unpin(*cast_, source_->shard());
    }
  }

 private:
  c10::intrusive_ptr<CastStorage> cast_;
  c10::intrusive_ptr<ShardedStorage> source_;
};

// Gives `tensor` its own data if it is a lazy cast.
inline void make_cast_plain(const at::Tensor& tensor) {
  if (CastStorage* cast = CastStorage::of(tensor)) {
    Team::of(cast->source()).make_plain(*cast);
  }
}

}  // namespace lazyshard
