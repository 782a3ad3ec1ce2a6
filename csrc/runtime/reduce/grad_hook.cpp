#include "csrc/runtime/reduce/grad_hook.h"

#include "csrc/device/no_dispatch_guard.h"
#include "csrc/device/streams.h"
#include "csrc/runtime/reduce/forward_casts.h"
#include "csrc/runtime/reduce/parameters.h"

namespace lazyshard {

namespace autograd = torch::autograd;

class GradHook::Hook : public autograd::FunctionPreHook {
 public:
  Hook(Receiver receiver, RowReceiver row_receiver)
      : receiver_(std::move(receiver)), row_receiver_(std::move(row_receiver)) {}

  autograd::variable_list operator()(const autograd::variable_list& grads) override {
    at::Tensor narrow = std::exchange(handed_over, {});
    if (narrow.defined() || !lookups.empty()) {
      streams.overtake((narrow.defined() ? narrow : lookups.front().values).device());
    }
    RowSum rows = take_rows();
    if (narrow.defined() && grads[0].defined()) {
      const NoDispatchGuard hidden;
      add_gradient(narrow, grads[0]);
    }
    // Not a second reference, which would change the ops that a mode sees.
    const at::Tensor& grad = narrow.defined() ? narrow : grads[0];
    if (rows.defined() && grad.defined()) {
      receiver_(sum_of(std::exchange(rows, {}), grad));
    } else if (rows.defined()) {
      row_receiver_(rows);
    } else if (grad.defined()) {
      receiver_(grad);
    }
    return {at::Tensor()};
  }

  bool takes_rows() const { return static_cast<bool>(row_receiver_); }

  at::Tensor handed_over;
  std::vector<RowSum> lookups;
  StreamUses streams;

 private:
  RowSum take_rows() {
    const NoDispatchGuard hidden;
    return RowSum::join(std::exchange(lookups, {}));
  }

  // The rows add up among themselves first, as in their dense gradient.
  static at::Tensor sum_of(const RowSum& rows, const at::Tensor& other) {
    const NoDispatchGuard hidden;
    return rows.widen(other.scalar_type()).to_dense(other.size(0)).add_(other);
  }

  Receiver receiver_;
  RowReceiver row_receiver_;
};

GradHook::GradHook(const at::Tensor& leaf, Receiver receiver, RowReceiver row_receiver)
    : leaf_(leaf),
      accumulator_(compat::grad_accumulator(leaf)),
      held_back_(std::move(compat::post_accumulate_hook(leaf))) {
  auto hook = std::make_unique<Hook>(std::move(receiver), std::move(row_receiver));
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

bool GradHook::hand_over_rows(c10::function_ref<RowSum()> make) {
  const auto node = autograd::get_current_node();
  if (!node || compat::has_dispatch_mode() || autograd::AnomalyMode::is_enabled() ||
      !compat::is_lookup(*node) || !node->post_hooks().empty() || !node->next_edge(0).function) {
    return false;
  }
  Hook* hook = find_unwatched(past_forward_cast(*node->next_edge(0).function));
  if (hook == nullptr || !hook->takes_rows()) {
    return false;
  }
  hook->lookups.push_back(make());
  hook->streams.overtake(hook->lookups.back().values.device());
  return true;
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
