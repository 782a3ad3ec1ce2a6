#include "csrc/runtime/reduce/forward_casts.h"

#include <torch/csrc/autograd/functions/utils.h>

#include "csrc/runtime/context.h"
#include "csrc/runtime/initialization.h"
#include "csrc/runtime/reduce/grad_hook.h"
#include "csrc/runtime/setup/native_models.h"
#include "csrc/runtime/shard.h"

namespace lazyshard {
namespace {

// Casts are made before the whole forward. With their true age, autograd would run these last, and
// hold every dense gradient until then.
struct ForwardCastBackward : torch::autograd::Node {
  explicit ForwardCastBackward(const at::Tensor& parameter)
      : Node(compat::kAsSoonAsReady, {compat::gradient_edge(parameter)}) {}

  torch::autograd::variable_list apply(torch::autograd::variable_list&& grads) override {
    const bool taken = grads[0].defined() && GradHook::hand_over(*next_edge(0).function, grads[0]);
    return {taken ? at::Tensor() : std::move(grads[0])};  // Autograd converts the dtype.
  }
  std::string name() const override { return "ForwardCastBackward"; }
};

}  // namespace

std::optional<c10::ScalarType> param_dtype_of(const at::Tensor& parameter) {
  const ShardedStorage* storage = ShardedStorage::of(parameter);
  if (storage != nullptr) {
    return storage->shard().gather.param_dtype;
  }
  const auto replaced = find_native_parameter(parameter);
  return replaced && parameter.is_floating_point() ? replaced->param_dtype : std::nullopt;
}

at::Tensor make_forward_cast(const at::Tensor& parameter, std::optional<c10::ScalarType> wish) {
  if (!parameter.is_floating_point()) {
    return parameter;
  }
  if (!is_whole_view(parameter)) {
    const auto replaced = find_native_parameter(parameter);
    return replaced ? parameter.to(
                          wish.value_or(replaced->param_dtype.value_or(parameter.scalar_type())))
                    : parameter;
  }
  ShardedStorage& storage = *ShardedStorage::of(parameter);
  const c10::ScalarType dtype =
      wish.value_or(param_dtype_of(parameter).value_or(parameter.scalar_type()));
  TORCH_CHECK_VALUE(c10::isFloatingType(dtype), "lazyshard: ", storage.meta().name,
                    " cannot be cast to ", dtype, " for a forward. Pass a floating-point dtype.");
  if (dtype == parameter.scalar_type()) {
    return parameter;
  }
  check_initialized(parameter);
  const c10::InferenceMode as_the_parameter(parameter.is_inference());
  at::Tensor cast =
      make_lazy_tensor(c10::Storage(storage.context().cast(storage, dtype, /*follows=*/true)),
                       dtype, parameter.sizes(), parameter.strides());
  attach_forward_cast(cast, parameter);
  return cast;
}

void attach_forward_cast(const at::Tensor& cast, const at::Tensor& parameter) {
  if (!parameter.is_inference() && !cast.is_inference()) {
    cast.unsafeGetTensorImpl()->set_version_counter(
        parameter.unsafeGetTensorImpl()->version_counter());
  }
  if (parameter.requires_grad() && !cast.is_inference()) {
    torch::autograd::set_history(cast, compat::make_node<ForwardCastBackward>(parameter));
  }
}

torch::autograd::Node& past_forward_cast(torch::autograd::Node& node) {
  const bool is_passed = dynamic_cast<ForwardCastBackward*>(&node) != nullptr &&
                         node.pre_hooks().empty() && node.post_hooks().empty() &&
                         node.tensor_pre_hooks().empty() && node.retains_grad_hooks().empty();
  return is_passed ? *node.next_edge(0).function : node;
}

}  // namespace lazyshard
