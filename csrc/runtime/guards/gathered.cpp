#include "csrc/runtime/guards/gathered.h"

#include "csrc/runtime/initialization.h"
#include "csrc/runtime/runtime.h"

namespace lazyshard {

void Gathered::enter() {
  for (const at::Tensor& tensor : std::exchange(tensors_, {})) {
    if (CastStorage* cast = CastStorage::of(tensor)) {
      pins_.emplace_back(*cast, writable_);
    } else if (ShardedStorage* storage = ShardedStorage::of(tensor)) {
      check_initialized(tensor);
      pins_.emplace_back(*storage, writable_);
    }
    if (watched_) {
      storage_ = static_cast<const PinnableStorage*>(tensor.storage().unsafeGetStorageImpl());
      source_ = source_of(tensor);
      before_ = look();
    }
  }
}

std::pair<int64_t, uint64_t> Gathered::look() const {
  ContextLock& lock = Runtime::of(*source_).lock;
  lock.lock_to_read();
  const std::lock_guard held(lock, std::adopt_lock);
  return Pins::state_of_copy(*storage_);
}

void Gathered::leave(bool /*completed*/) {
  const std::vector<Pin> pins = std::move(pins_);
  if (source_ == nullptr) {
    return;
  }
  const auto [generation, hash] = look();
  if (generation == before_.first && hash != before_.second) {
    Runtime::of(*source_).watchdog.report(
        c10::str("rank ", source_->context().global_rank(), " wrote to ", source_->meta().name,
                 " through its data pointer, which points to a copy. Write to the tensor, or run "
                 "that kernel inside summon_full_params."),
        Fault::kWrongValue);
  }
}

}  // namespace lazyshard
