#include <ATen/WrapDimUtils.h>
#include <ATen/ops/empty.h>
#include "csrc/device/no_dispatch_guard.h"
#include "dispatch/handlers/handlers.h"
#include "dispatch/whole_tensors.h"

namespace lazyshard {

void run_concatenation(const Call& call, const Operands& operands) {
  if (operands.sharded <= 2) {
    run_on_whole_tensors(call, operands);
    return;
  }
  // The kernel checks the shapes and makes the result, from stand-ins that hold one element.
  const std::vector<at::Tensor> inputs = call.argument(0).toTensorVector();
  Stack stack = call.arguments();
  stack[0] = map_tensors(stack[0], [](const at::Tensor& tensor) {
    const NoDispatchGuard hidden;
    return ShardedStorage::of(tensor) != nullptr
               ? at::empty({}, tensor.options()).expand(tensor.sizes())
               : tensor;
  });
  call.run_on(stack);

  const NoDispatchGuard hidden;
  const at::Tensor& result = stack[0].toTensor();
  const int64_t dim = at::maybe_wrap_dim(call.argument(1).toInt(), result.dim());
  const bool stacks = call.rule.name == "aten::stack";
  int64_t start = 0;
  for (const at::Tensor& input : inputs) {
    if (input.numel() == 0) {
      continue;
    }
    const int64_t length = stacks ? 1 : input.size(dim);
    if (ShardedStorage::of(input) != nullptr) {
      (stacks ? result.select(dim, start) : result.narrow(dim, start, length)).copy_(input);
    }
    start += length;
  }
  call.finish(std::move(stack));
}

}  // namespace lazyshard
