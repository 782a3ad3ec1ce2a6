#include "csrc/tensor/geometry.h"

#include <ATen/ops/empty_strided.h>

namespace lazyshard {

bool is_whole_view(const at::Tensor& tensor) {
  const ShardedStorage* storage = ShardedStorage::of(tensor);
  return storage != nullptr && tensor.scalar_type() == storage->shard().dtype &&
         tensor.numel() == storage->shard().layout.numel() && tensor.storage_offset() == 0 &&
         tensor.is_non_overlapping_and_dense() && !tensor.is_conj() && !tensor.is_neg();
}

bool same_geometry(const at::Tensor& a, const at::Tensor& b) {
  if (a.sizes() != b.sizes()) {
    return false;
  }
  for (int64_t dim = 0; dim < a.dim() && a.numel() > 0; ++dim) {
    if (a.size(dim) > 1 && a.stride(dim) != b.stride(dim)) {
      return false;
    }
  }
  return true;
}

at::Tensor as_dense(const at::Tensor& plain) {
  const bool ready = plain.is_non_overlapping_and_dense() && !plain.is_conj() && !plain.is_neg() &&
                     !plain._is_zerotensor();
  return ready ? plain : plain.clone();
}

at::Tensor flatten_like(const at::Tensor& plain, const at::Tensor& like) {
  const at::Tensor laid_out =
      same_geometry(plain, like)
          ? as_dense(plain)
          : at::empty_strided(like.sizes(), like.strides(), plain.options()).copy_(plain);
  return laid_out.as_strided({like.numel()}, {1});
}

at::Tensor part_of(const at::Tensor& flat, const ChunkLayout& layout, int rank) {
  return flat.narrow(0, layout.begin(rank), layout.length(rank));
}

at::Tensor view_onto(const at::Tensor& whole, const at::Tensor& sharded) {
  at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(whole.storage()), c10::DispatchKeySet(sharded.options().computeDispatchKey()),
      sharded.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(sharded.sizes(), sharded.strides(),
                                                    sharded.storage_offset());
  view._set_conj(sharded.is_conj());
  view._set_neg(sharded.is_neg());
  return view;
}

}  // namespace lazyshard
