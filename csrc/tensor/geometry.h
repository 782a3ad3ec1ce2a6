#pragma once

#include <ATen/core/Tensor.h>

#include "csrc/tensor/sharded_storage.h"

namespace lazyshard {

// True if `tensor` is sharded and shows every element of its storage exactly once, unchanged.
// Only then does an elementwise op on it equal that op on the shards.
bool is_whole_view(const at::Tensor& tensor);

// True if equal indices mean equal places in memory order.
bool same_geometry(const at::Tensor& a, const at::Tensor& b);

// Tensor::is_alias_of looks at the data pointers, which a sharded storage refuses.
inline bool same_storage(const at::Tensor& a, const at::Tensor& b) {
  return a.storage().unsafeGetStorageImpl() == b.storage().unsafeGetStorageImpl();
}

// `plain` with dense strides and no lazy negation or conjugation; itself if it is so already.
at::Tensor as_dense(const at::Tensor& plain);

// The elements of `plain`, broadcast to the shape of the dense tensor `like`, flat and in the
// memory order of `like`. A view where possible.
at::Tensor flatten_like(const at::Tensor& plain, const at::Tensor& like);

// One rank's run of a flat tensor.
at::Tensor part_of(const at::Tensor& flat, const ChunkLayout& layout, int rank);

// The plain tensor that `sharded` would be if `whole` were its storage.
at::Tensor view_onto(const at::Tensor& whole, const at::Tensor& sharded);

}  // namespace lazyshard
