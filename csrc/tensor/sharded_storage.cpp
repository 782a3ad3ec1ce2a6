#include "csrc/tensor/sharded_storage.h"

#include <torch/csrc/autograd/variable.h>

namespace lazyshard {
namespace {

at::Tensor keyed_tensor(c10::Storage storage, c10::ScalarType dtype) {
  const c10::DispatchKeySet keys(
      {c10::computeDispatchKey(dtype, c10::kStrided, storage.device()), kShardedKey});
  return at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys,
                                                  c10::scalarTypeToTypeMeta(dtype));
}

}  // namespace

ShardedStorage::ShardedStorage(std::shared_ptr<ShardOwner> owner, ShardPtr shard)
    : c10::StorageImpl(use_byte_size_t(), shard->whole_bytes(),
                       c10::DataPtr(nullptr, shard->device),
                       /*allocator=*/nullptr, /*resizable=*/false),
      owner_(std::move(owner)),
      shard_(std::move(shard)),
      locked_message_("lazyshard: " + shard_->name +
                      " is sharded, so it has no data pointer here. Use lazyshard.full_tensor(t) "
                      "for a plain copy, or run this code inside `with lazyshard.gathered(t):`.") {
  detach();
}

ShardedStorage::~ShardedStorage() { ShardedStorage::release_resources(); }

void ShardedStorage::release_resources() {
  if (owner_ != nullptr) {
    owner_->release(*shard_);
    owner_.reset();
    shard_.reset();
  }
  c10::StorageImpl::release_resources();
}

void ShardedStorage::attach(std::byte* whole) {
  set_data_ptr_noswap(c10::DataPtr(whole, shard_->device));
  if (throw_on_immutable_data_ptr()) {
    // The message moves out and back, so that pinning allocates nothing.
    locked_message_ = std::move(get_extra_meta().custom_data_ptr_error_msg_).value_or("");
    clear_data_ptr_access_error_msg_();
  }
}

void ShardedStorage::detach() {
  release_data_and_set_meta_custom_data_ptr_error_msg_(std::move(locked_message_));
  set_data_ptr_noswap(c10::DataPtr(nullptr, shard_->device));
}

at::Tensor make_sharded_tensor(std::shared_ptr<ShardOwner> owner, ShardPtr shard,
                               c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  const c10::ScalarType dtype = shard->dtype;
  c10::Storage storage(c10::make_intrusive<ShardedStorage>(std::move(owner), std::move(shard)));
  at::Tensor tensor = keyed_tensor(std::move(storage), dtype);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
  return tensor;
}

void rebind(const at::Tensor& tensor, const at::Tensor& source) {
  // What Tensor::set_data does, less its demand for equal key sets on some devices.
  auto* meta = torch::autograd::impl::get_autograd_meta(tensor);
  if (meta != nullptr && !tensor.options().type_equal(source.options())) {
    meta->grad_accumulator_.reset();
  }
  tensor.unsafeGetTensorImpl()->shallow_copy_from(source.getIntrusivePtr());
}

void restore_key(const at::Tensor& tensor) {
  if (ShardedStorage::of(tensor) == nullptr || tensor.key_set().has(kShardedKey)) {
    return;
  }
  const at::Tensor keyed = keyed_tensor(tensor.storage(), tensor.scalar_type());
  keyed.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                     tensor.storage_offset());
  rebind(tensor, keyed);
}

}  // namespace lazyshard
