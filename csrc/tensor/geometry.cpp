#include "csrc/tensor/geometry.h"

#include <ATen/ops/empty_strided.h>

#include "csrc/compat/storage.h"

namespace lazyshard {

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
                     !compat::is_zero_tensor(plain);
  return ready ? plain : plain.clone();
}

at::Tensor flatten_like(const at::Tensor& plain, const at::Tensor& like) {
  const at::Tensor laid_out =
      same_geometry(plain, like)
          ? as_dense(plain)
          : at::empty_strided(like.sizes(), like.strides(), plain.options()).copy_(plain);
  return laid_out.as_strided({like.numel()}, {1});
}

at::Tensor to_shard_order(const at::Tensor& flat, const ChunkLayout& layout) {
  if (!layout.reorders()) {
    return flat;
  }
  const ChunkLayout::Split& split = *layout.split();
  return flat.view({split.outer, -1, split.inner}).transpose(0, 1).contiguous().view(-1);
}

at::Tensor to_memory_order(const at::Tensor& flat, const ChunkLayout& layout) {
  if (!layout.reorders()) {
    return flat;
  }
  const ChunkLayout::Split& split = *layout.split();
  return flat.view({-1, split.outer, split.inner}).transpose(0, 1).contiguous().view(-1);
}

at::Tensor part_of(const at::Tensor& flat, const ChunkLayout& layout, int rank) {
  if (!layout.reorders()) {
    return flat.narrow(0, layout.begin(rank), layout.length(rank));
  }
  const ChunkLayout::Split& split = *layout.split();
  const int64_t slice = split.outer * split.inner;
  return flat.view({split.outer, -1, split.inner})
      .narrow(1, layout.begin(rank) / slice, layout.length(rank) / slice)
      .transpose(0, 1)
      .contiguous()
      .view(-1);
}

at::Tensor shaped_as_chunk(const at::Tensor& run, const ChunkLayout& layout, int rank) {
  const ChunkLayout::Split* split = layout.split();
  if (split == nullptr) {
    return run;
  }
  std::vector<int64_t> sizes = split->sizes;
  std::vector<int64_t> strides = split->strides;
  const int64_t extent = sizes[split->spec.dim];
  const auto chunks = std::ssize(split->spec.owners);
  const int64_t step = (extent + chunks - 1) / chunks;
  const int place = layout.place(rank);
  for (int64_t& stride : strides) {
    stride /= extent > 1 && stride > split->inner ? extent : 1;
  }
  sizes[split->spec.dim] = place < 0 ? 0 : std::clamp<int64_t>(extent - place * step, 0, step);
  strides[split->spec.dim] = split->outer * split->inner;
  return run.as_strided(sizes, strides);
}

at::Tensor view_onto(const at::Tensor& whole, const at::Tensor& sharded) {
  at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(whole.storage()), c10::DispatchKeySet(sharded.options().computeDispatchKey()),
      sharded.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(sharded.sizes(), sharded.strides(),
                                                    sharded.storage_offset());
  compat::copy_lazy_signs(view, sharded);
  return view;
}

}  // namespace lazyshard
