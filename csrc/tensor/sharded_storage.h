#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/StorageImpl.h>

#include <typeinfo>

#include "csrc/tensor/shard.h"

namespace lazyshard {

// Tensors on sharded storage carry this key beside their device's. It ranks below Python, so modes
// run first, and it leaves PrivateUse1 to real devices.
constexpr c10::DispatchKey kShardedKey = c10::DispatchKey::CustomRNGKeyId;

// Whoever answers for a shard towards the other ranks.
class ShardOwner {
 public:
  virtual ~ShardOwner() = default;
  virtual void release(Shard& shard) noexcept = 0;
};

// Reports the whole tensor's size and has data only while pinned. At other times raw access throws.
// Views share it, which is what keeps them lazy.
class ShardedStorage final : public c10::StorageImpl {
 public:
  ShardedStorage(std::shared_ptr<ShardOwner> owner, ShardPtr shard);
  ~ShardedStorage() override;
  void release_resources() override;

  // Null unless `tensor` is sharded.
  static ShardedStorage* of(const at::TensorBase& tensor) {
    if (!tensor.defined()) {
      return nullptr;
    }
    c10::StorageImpl* impl = tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
    const bool sharded = impl != nullptr && typeid(*impl) == typeid(ShardedStorage);
    return sharded ? static_cast<ShardedStorage*>(impl) : nullptr;
  }

  ShardOwner& owner() const { return *owner_; }
  Shard& shard() const { return *shard_; }
  const ShardPtr& shared_shard() const { return shard_; }

  void attach(std::byte* whole);
  void detach();

  // What holds the attached data in place. The runtime keeps this, under its own lock.
  struct Pinned {
    int count = 0;
    Unit* unit = nullptr;  // In the window,
    at::Tensor copy;       // or in a buffer of its own. With neither, in shared memory.
    StreamUses streams;
  };
  Pinned pinned;

 private:
  std::shared_ptr<ShardOwner> owner_;
  ShardPtr shard_;
  std::string locked_message_;
};

// A tensor with the given dense geometry over a new storage for `shard`.
at::Tensor make_sharded_tensor(std::shared_ptr<ShardOwner> owner, ShardPtr shard,
                               c10::IntArrayRef sizes, c10::IntArrayRef strides);

// Points `tensor` at the storage, geometry and keys of `source`, keeping its identity.
void rebind(const at::Tensor& tensor, const at::Tensor& source);

// Gives the key to a tensor that came to share a sharded storage without it.
void restore_key(const at::Tensor& tensor);

}  // namespace lazyshard
