#include "csrc/runtime/forward_casts.h"

#include <torch/csrc/autograd/functions/utils.h>

#include "csrc/runtime/intake.h"
#include "csrc/runtime/team.h"
#include "csrc/tensor/filling.h"
#include "csrc/tensor/geometry.h"

namespace lazyshard {
namespace {

// Autograd runs younger nodes first, and casts are made before the whole forward. With their true
// age they would hold every dense gradient until the end of the backward.
constexpr uint64_t kAsSoonAsReady = UINT64_MAX - 1;

struct ForwardCastBackward : torch::autograd::Node {
  explicit ForwardCastBackward(const at::Tensor& parameter)
      : Node(kAsSoonAsReady, {torch::autograd::impl::gradient_edge(parameter)}) {}

  torch::autograd::variable_list apply(torch::autograd::variable_list&& grads) override {
    const bool taken = grads[0].defined() && Intake::hand_over(*next_edge(0).function, grads[0]);
    return {taken ? at::Tensor() : std::move(grads[0])};  // Autograd converts the dtype.
  }
  std::string name() const override { return "ForwardCastBackward"; }
};

}  // namespace

at::Tensor cast_for_forward(const at::Tensor& parameter, c10::ScalarType dtype) {
  ShardedStorage& storage = *ShardedStorage::of(parameter);
  TORCH_INTERNAL_ASSERT(is_whole_view(parameter));
  check_filled(parameter);
  const c10::InferenceMode as_the_parameter(parameter.is_inference());
  at::Tensor cast =
      make_lazy_tensor(c10::Storage(Team::of(storage).cast(storage, dtype, /*follows=*/true)),
                       dtype, parameter.sizes(), parameter.strides());
  if (!parameter.is_inference()) {
    cast.unsafeGetTensorImpl()->set_version_counter(
        parameter.unsafeGetTensorImpl()->version_counter());
  }
  if (parameter.requires_grad()) {
    torch::autograd::set_history(cast, compat::make_node<ForwardCastBackward>(parameter));
  }
  return cast;
}

}  // namespace lazyshard
