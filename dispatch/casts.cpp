#include "dispatch/casts.h"

#include "csrc/compat/autocast.h"
#include "csrc/tensor/geometry.h"
#include "dispatch/on_shards.h"

namespace lazyshard {

bool try_cast_lazily(const Call& call) {
  if (call.rule.name != "aten::_to_copy" || call.rule.tensors.size() != 1 ||
      !compat::is_inside_autocast()) {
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
  Team& team = Team::of(storage);
  if (storage.shard().unit == nullptr || team.in_scope()) {
    return false;
  }
  call.finish(
      {make_lazy_tensor(c10::Storage(team.cast(storage, dtype.toScalarType(), /*follows=*/false)),
                        dtype.toScalarType(), source.sizes(), source.strides())});
  return true;
}

std::vector<Pin> resolve_casts(const Call& call, bool may_keep) {
  call.for_each_tensor([&](const TensorArgument& spec, const at::Tensor& tensor) {
    const CastStorage* cast = CastStorage::of(tensor);
    TORCH_CHECK(cast == nullptr || !cast->follows || !call.writes(spec), "lazyshard: on rank ",
                cast->source().owner().job_rank(), ", ", call.rule.name, " would write to ",
                cast->source().shard().name,
                " inside a forward, which under mixed_precision sees only a cast of it. Make the "
                "write outside forward, or pass the parameter in `ignore`.");
    if (may_keep || call.writes(spec)) {
      make_cast_plain(tensor);
    }
  });
  std::vector<Pin> pins;
  call.for_each_tensor([&](const TensorArgument&, const at::Tensor& tensor) {
    if (CastStorage* cast = CastStorage::of(tensor)) {
      pins.emplace_back(*cast);
    }
  });
  return pins;
}

}  // namespace lazyshard
