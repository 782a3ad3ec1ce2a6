#include "csrc/tensor/filling.h"

#include <ATen/ops/zeros.h>

#include "csrc/device/no_dispatch_guard.h"
#include "csrc/tensor/geometry.h"
#include "csrc/tensor/origins.h"

namespace lazyshard {
namespace {

// The marks of the elements that `tensor` shows. A view of another dtype is given none.
at::Tensor marks_of(const Shard& shard, const at::Tensor& tensor) {
  return shard.filled.defined() && tensor.element_size() == shard.itemsize
             ? shard.filled.as_strided(tensor.sizes(), tensor.strides(), tensor.storage_offset())
             : at::Tensor();
}

}  // namespace

void check_filled(const at::Tensor& tensor) {
  const ShardedStorage& storage = *ShardedStorage::of(tensor);
  const Shard& shard = storage.shard();
  if (shard.unfilled) {
    const NoDispatchGuard hidden;
    const at::Tensor marks = marks_of(shard, tensor);
    TORCH_CHECK(marks.defined() && marks.all().item<bool>(), "lazyshard: rank ",
                storage.owner().job_rank(), " read ", shard.name,
                shard.starting ? ", which was on the meta device and has never been filled"
                               : ", which a load that failed has not filled",
                shard.filled.defined() || !shard.starting ? " in full" : "",
                ". Initialize it on every rank, with reset_parameters or nn.init, or call "
                "lazyshard.load.");
  }
  if (shard.follows_origin) {
    check_origin(storage);
  }
}

void note_filled(const at::Tensor& tensor) {
  Shard& shard = ShardedStorage::of(tensor)->shard();
  if (shard.unfilled && !is_whole_view(tensor)) {
    const NoDispatchGuard hidden;
    if (!shard.filled.defined()) {
      shard.filled = at::zeros({shard.layout.numel()}, at::kBool);
    }
    if (const at::Tensor marks = marks_of(shard, tensor); marks.defined()) {
      marks.fill_(true);
    }
    if (!shard.filled.all().item<bool>()) {
      return;
    }
  }
  shard.unfilled = false;
  shard.filled.reset();
}

}  // namespace lazyshard
