#include "csrc/compat/autocast.h"
#include "dispatch/handlers/handlers.h"
#include "dispatch/on_shards.h"

namespace lazyshard {
namespace {

// Ends the call with a lazy result if it is autocast's kind of cast of a parameter.
bool try_cast_lazily(const Call& call) {
  if (call.rule.tensors.size() != 1 || !compat::is_inside_autocast()) {
    return false;
  }
  const at::Tensor& source = call.argument(0).toTensor();
  const c10::IValue dtype = call.named("dtype");
  const bool narrows = source.scalar_type() == at::kFloat && !dtype.isNone() &&
                       (dtype.toScalarType() == at::kHalf || dtype.toScalarType() == at::kBFloat16);
  if (!narrows || !is_whole_view(source) || !keeps_placement(call, source)) {
    return false;
  }
  ShardedStorage& storage = *ShardedStorage::of(source);
  ShardingContext& context = storage.context();
  if (!storage.is_in_unit() || context.in_scope()) {
    return false;
  }
  call.finish({make_lazy_tensor(
      c10::Storage(context.cast(storage, dtype.toScalarType(), /*follows=*/false)),
      dtype.toScalarType(), source.sizes(), source.strides())});
  return true;
}

}  // namespace

void run_cast(const Call& call, const Operands& operands) {
  if (!try_cast_lazily(call)) {
    run_pointwise(call, operands);
  }
}

}  // namespace lazyshard
