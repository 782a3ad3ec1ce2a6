#include <ATen/ops/empty.h>
#include "csrc/device/no_dispatch_guard.h"
#include "csrc/runtime/tensors.h"
#include "dispatch/handlers/handlers.h"

namespace lazyshard {

// The kernel compares data pointers, so it is kept away from sharded storages.
void run_set(const Call& call, const Operands& /*operands*/) {
  const at::Tensor self = call.argument(0).toTensor();
  const c10::IValue source = call.named("source");
  if (source.isTensor() && ShardedStorage::of(source.toTensor()) != nullptr) {
    TORCH_CHECK(self.options().type_equal(source.toTensor().options()),
                "set_ needs a source of type ", self.toString(), ", not ",
                source.toTensor().toString());
    rebind(self, source.toTensor());
    call.finish({self});
    return;
  }
  // A parameter stays sharded, as when its .data is assigned.
  if (is_whole_view(self) && ShardedStorage::of(self)->is_in_unit() && source.isTensor() &&
      call.arguments().size() == 2 && self.options().type_equal(source.toTensor().options()) &&
      self.sizes() == source.toTensor().sizes()) {
    assign_data(self, source.toTensor());
    call.finish({self});
    return;
  }
  Stack stack = call.arguments();
  {
    const NoDispatchGuard hidden;
    stack[0] = at::empty({0}, self.options());
  }
  call.run_on(stack);
  rebind(self, stack[0].toTensor());
  call.finish(std::move(stack));
}

}  // namespace lazyshard
