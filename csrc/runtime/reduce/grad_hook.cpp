#include "csrc/runtime/reduce/grad_hook.h"

#include "csrc/device/no_dispatch_guard.h"
#include "csrc/device/streams.h"
#include "csrc/runtime/reduce/parameters.h"

namespace lazyshard {

namespace autograd = torch::autograd;

class GradHook::Hook : public autograd::FunctionPreHook {
 public:
  explicit Hook(Receiver receiver) : receiver_(std::move(receiver)) {}

  autograd::variable_list operator()(const autograd::variable_list& grads) override {
    at::Tensor narrow = std::exchange(handed_over, {});
    if (narrow.defined()) {
      streams.overtake(narrow.device());
    }
    if (narrow.defined() && grads[0].defined()) {
      const NoDispatchGuard hidden;
      add_gradient(narrow, grads[0]);
    }
    // Not a second reference, which would change the ops that a mode sees.
    const at::Tensor& grad = narrow.defined() ? narrow : grads[0];
    if (rows.defined()) {
      receiver_(sum_of(std::exchange(rows, {}), grad));
    } else if (grad.defined()) {
      receiver_(grad);
    }
    return {at::Tensor()};
  }

  at::Tensor handed_over;
  StreamUses streams;
  bool takes_rows = false;
  at::Tensor rows;

 private:
  // The rows add up among themselves first, as in their dense gradient.
  static at::Tensor sum_of(const at::Tensor& rows, const at::Tensor& other) {
    if (!other.defined()) {
      return rows;
    }
    const NoDispatchGuard hidden;
    return rows.to_dense()
        .to(c10::promoteTypes(rows.scalar_type(), other.scalar_type()))
        .add_(other);
  }

  Receiver receiver_;
};

GradHook::GradHook(const at::Tensor& leaf, Receiver receiver, bool takes_rows)
    : leaf_(leaf),
      accumulator_(compat::grad_accumulator(leaf)),
      held_back_(std::move(compat::post_accumulate_hook(leaf))) {
  auto hook = std::make_unique<Hook>(std::move(receiver));
  hook->takes_rows = takes_rows;
  hook_ = hook.get();
  accumulator_->add_pre_hook(std::move(hook));
}

GradHook::~GradHook() {
  std::erase_if(accumulator_->pre_hooks(), [&](const auto& hook) { return hook.get() == hook_; });
  if (held_back_) {
    compat::post_accumulate_hook(leaf_) = std::move(held_back_);
  }
}

GradHook::Hook* GradHook::find_unwatched(autograd::Node& accumulator) {
  auto& hooks = accumulator.pre_hooks();
  const bool is_watched = hooks.size() != 1 || !accumulator.tensor_pre_hooks().empty() ||
                          c10::GradMode::is_enabled() || compat::backward_captures_gradients();
  return is_watched ? nullptr : dynamic_cast<Hook*>(hooks.front().get());
}

at::Tensor* GradHook::find_sum_of_rows() {
  const auto node = autograd::get_current_node();
  if (!node || compat::has_dispatch_mode() || autograd::AnomalyMode::is_enabled() ||
      !compat::is_lookup(*node) || !node->post_hooks().empty() || !node->next_edge(0).function) {
    return nullptr;
  }
  Hook* hook = find_unwatched(*node->next_edge(0).function);
  return hook != nullptr && hook->takes_rows ? &hook->rows : nullptr;
}

bool GradHook::hand_over(autograd::Node& accumulator, const at::Tensor& grad) {
  Hook* hook = find_unwatched(accumulator);
  if (hook == nullptr || grad.key_set().has(c10::DispatchKey::Python)) {
    return false;
  }
  const NoDispatchGuard hidden;
  hook->streams.overtake(grad.device());
  add_gradient(hook->handed_over, grad);
  return true;
}

bool has_accumulation_hook(const at::Tensor& leaf) {
  const auto* hook = compat::post_accumulate_hook(leaf).get();
  return hook != nullptr && dynamic_cast<const StrayBackwardCheck*>(hook) == nullptr;
}

void run_accumulation_hook(const at::Tensor& leaf) {
  if (has_accumulation_hook(leaf)) {
    const c10::AutoGradMode as_in_backward(false);
    (*compat::post_accumulate_hook(leaf))(leaf);
  }
}

void add_gradient(at::Tensor& sum, const at::Tensor& more) {
  if (sum.defined()) {
    record_current_stream(sum);
    record_current_stream(more);
  }
  sum = sum.defined() ? sum + more : more;
}

}  // namespace lazyshard
