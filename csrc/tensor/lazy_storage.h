#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/StorageImpl.h>

#include <typeinfo>

namespace lazyshard {

// Tensors on lazy storage carry this key beside their device's. It ranks below Python, so modes run
// first, and it leaves PrivateUse1 to real devices.
constexpr c10::DispatchKey kShardedKey = c10::DispatchKey::CustomRNGKeyId;

// Reports the whole tensor's size and has data only while pinned. At other times raw access throws.
// Views share it, which is what keeps them lazy.
class LazyStorage : public c10::StorageImpl {
 public:
  void attach(std::byte* whole);
  void detach();
  // True once it has data of its own, for good.
  bool is_plain() const { return values_.defined(); }

 protected:
  LazyStorage(int64_t bytes, c10::Device device, const std::string& name);

  // The storage of `tensor` if it is exactly a `Storage`.
  template <typename Storage>
  static Storage* storage_of(const at::TensorBase& tensor) {
    c10::StorageImpl* impl = tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
    return impl != nullptr && typeid(*impl) == typeid(Storage) ? static_cast<Storage*>(impl)
                                                               : nullptr;
  }

  void take_values(at::Tensor values);

  at::Tensor values_;

 private:
  bool locked_ = false;
  std::string locked_message_;
};

at::Tensor make_lazy_tensor(c10::Storage storage, c10::ScalarType dtype, c10::IntArrayRef sizes,
                            c10::IntArrayRef strides, int64_t offset = 0);

// Points `tensor` at the storage, geometry and keys of `source`, keeping its identity.
void rebind(const at::Tensor& tensor, const at::Tensor& source);

// The same for a while: a backward that is pending will still find `tensor` once it is itself
// again.
void swap_data(const at::Tensor& tensor, const at::Tensor& source);

// Gives the key to a tensor that came to share a lazy storage without it.
void restore_key(const at::Tensor& tensor);

}  // namespace lazyshard
