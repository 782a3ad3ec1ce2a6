#include "dispatch/handlers/handlers.h"
#include "dispatch/whole_tensors.h"

namespace lazyshard {

void run_resize(const Call& call, const Operands& /*operands*/) {
  const at::Tensor self = call.argument(0).toTensor();
  const c10::IValue& shape = call.argument(1);
  const ShardedStorage* storage = ShardedStorage::of(self);
  if (storage != nullptr) {
    const int64_t numel =
        shape.isTensor() ? shape.toTensor().numel() : c10::multiply_integers(shape.toIntVector());
    TORCH_CHECK(
        (self.storage_offset() + numel) * self.element_size() <= storage->meta().whole_bytes() ||
            numel == 0,
        "lazyshard: rank ", storage->context().global_rank(), " cannot grow ", storage->meta().name,
        " in place, since it is sharded. Assign a larger tensor to its .data instead.");
  }
  run_pinned(call);
}

}  // namespace lazyshard
