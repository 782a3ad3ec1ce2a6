#include "dispatch/casts.h"

namespace lazyshard {

std::vector<Pin> resolve_casts(const Call& call, bool may_keep) {
  call.for_each_tensor([&](const TensorArgument& spec, const at::Tensor& tensor) {
    const CastStorage* cast = CastStorage::of(tensor);
    TORCH_CHECK(cast == nullptr || !cast->follows || !call.writes(spec), "lazyshard: on rank ",
                cast->source().context().global_rank(), ", ", call.rule.name, " would write to ",
                cast->source().meta().name,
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
