#pragma once

#include <ATen/core/Tensor.h>

#include "csrc/device/memory.h"
#include "csrc/tensor/chunk_layout.h"

namespace lazyshard {

// False for what is sparse, nested or quantized, or of a subclass that has its own dispatch. The
// engine cannot read those by their memory.
inline bool is_ordinary(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized() &&
         !tensor.key_set().has(c10::DispatchKey::Python);
}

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

// Between a whole flat tensor's two orders. They copy only if they must. See Note [Shard order].
at::Tensor to_shard_order(const at::Tensor& flat, const ChunkLayout& layout);
at::Tensor to_memory_order(const at::Tensor& flat, const ChunkLayout& layout);

// One rank's run of a flat tensor in memory order.
at::Tensor part_of(const at::Tensor& flat, const ChunkLayout& layout, int rank);

// A rank's run, in the shape of the chunk that it is. Without a spec, the run as it is.
at::Tensor shaped_as_chunk(const at::Tensor& run, const ChunkLayout& layout, int rank);

// The plain tensor that `sharded` would be if `whole` were its storage.
at::Tensor view_onto(const at::Tensor& whole, const at::Tensor& sharded);

}  // namespace lazyshard
