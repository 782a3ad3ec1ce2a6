#include "csrc/device/no_dispatch_guard.h"
#include "csrc/tensor/geometry.h"
#include "dispatch/handlers/handlers.h"
#include "dispatch/on_shards.h"

namespace lazyshard {

void run_metadata(const Call& call, const Operands& operands) {
  if (call.rule.ignores_input && try_on_shards(call, operands)) {
    return;
  }
  call.run();
  // Module.to_empty assigns this to `.data`, where the ranks' garbage would count as a difference.
  if (operands.sharded > 0 && call.rule.name == "aten::empty_like") {
    const NoDispatchGuard hidden;
    if (const at::Tensor& result = call.results().front().toTensor(); is_ordinary(result)) {
      result.zero_();
    }
  }
}

}  // namespace lazyshard
