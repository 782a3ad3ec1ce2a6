#include "csrc/tensor/lazy_storage.h"

#include "csrc/compat/autograd.h"
#include "csrc/compat/storage.h"
#include "csrc/device/memory.h"

namespace lazyshard {

LazyStorage::LazyStorage(int64_t bytes, c10::Device device, const std::string& name)
    : c10::StorageImpl(use_byte_size_t(), bytes, c10::DataPtr(nullptr, device),
                       /*allocator=*/nullptr, /*resizable=*/false),
      locked_message_("lazyshard: " + name +
                      " is sharded, so it has no data pointer here. Use lazyshard.full_tensor(t) "
                      "for a plain copy, or run this code inside `with lazyshard.gathered(t):`.") {
  detach();
}

void LazyStorage::attach(std::byte* whole) {
  if (std::exchange(locked_, false)) {
    // The message moves out and back, so that pinning allocates nothing.
    locked_message_ = compat::unlock_data_ptr(*this, get_extra_meta());
  }
  set_data_ptr_noswap(c10::DataPtr(whole, device()));
}

void LazyStorage::take_values(at::Tensor values) {
  values_ = std::move(values);
  attach(span_of(values_).data);
}

void LazyStorage::detach() {
  locked_ = true;
  compat::lock_data_ptr(*this, std::move(locked_message_));
  set_data_ptr_noswap(c10::DataPtr(nullptr, device()));
}

at::Tensor make_lazy_tensor(c10::Storage storage, c10::ScalarType dtype, c10::IntArrayRef sizes,
                            c10::IntArrayRef strides, int64_t offset) {
  const c10::DispatchKeySet keys(
      {c10::computeDispatchKey(dtype, c10::kStrided, storage.device()), kShardedKey});
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys,
                                                               c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return tensor;
}

void rebind(const at::Tensor& tensor, const at::Tensor& source) {
  // What Tensor::set_data does, less its demand for equal key sets on some devices.
  if (!tensor.options().type_equal(source.options())) {
    compat::forget_grad_accumulator(tensor);
  }
  swap_data(tensor, source);
}

void swap_data(const at::Tensor& tensor, const at::Tensor& source) {
  tensor.unsafeGetTensorImpl()->shallow_copy_from(source.getIntrusivePtr());
}

void restore_key(const at::Tensor& tensor) {
  const c10::StorageImpl* storage =
      tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
  if (storage != nullptr && typeid(*storage) != typeid(c10::StorageImpl) &&
      !tensor.key_set().has(kShardedKey) && dynamic_cast<const LazyStorage*>(storage) != nullptr) {
    rebind(tensor, make_lazy_tensor(tensor.storage(), tensor.scalar_type(), tensor.sizes(),
                                    tensor.strides(), tensor.storage_offset()));
  }
}

}  // namespace lazyshard
