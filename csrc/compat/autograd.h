#pragma once

#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/variable.h>

namespace lazyshard::compat {

// A shared_ptr up to torch 2.12, and an intrusive_ptr from 2.13.
using NodePtr = decltype(torch::autograd::Edge::function);

template <typename Node, typename... Args>
auto make_node(Args&&... args) {
  if constexpr (std::is_same_v<NodePtr, std::shared_ptr<torch::autograd::Node>>) {
    return std::make_shared<Node>(std::forward<Args>(args)...);
  } else {
    return c10::make_intrusive<Node>(std::forward<Args>(args)...);
  }
}

// Autograd runs younger nodes first. This sequence number makes one run once its inputs are there.
constexpr uint64_t kAsSoonAsReady = UINT64_MAX - 1;

inline torch::autograd::Edge gradient_edge(const at::Tensor& tensor) {
  return torch::autograd::impl::gradient_edge(tensor);
}

// A leaf's AccumulateGrad node: made if need be, or only if some graph holds it.
inline NodePtr grad_accumulator(const at::Tensor& leaf) {
  return torch::autograd::impl::grad_accumulator(leaf);
}
inline NodePtr existing_grad_accumulator(const at::Tensor& leaf) {
  return torch::autograd::impl::try_get_grad_accumulator(leaf);
}
inline void forget_grad_accumulator(const at::Tensor& tensor) {
  if (auto* meta = torch::autograd::impl::get_autograd_meta(tensor)) {
    meta->grad_accumulator_.reset();
  }
}

// The one slot for a leaf's post-accumulate hooks.
inline std::unique_ptr<torch::autograd::PostAccumulateGradHook>& post_accumulate_hook(
    const at::Tensor& leaf) {
  return torch::autograd::impl::materialize_autograd_meta(leaf)->post_acc_grad_hooks_;
}

// Runs the ops that AccumulateGrad would to add `grad` to `sum`, which may be undefined.
inline void accumulate_grad(const at::Tensor& leaf, at::Tensor& sum, const at::Tensor& grad) {
  torch::autograd::AccumulateGrad::accumulateGrad(
      leaf, sum, grad, /*num_expected_refs=*/1,
      [&](at::Tensor&& update) { sum = std::move(update); });
}

// Whether the running backward was given `inputs=`, or is an autograd.grad.
inline bool backward_captures_gradients() {
  const auto* captured = torch::autograd::get_current_graph_task_exec_info();
  return captured != nullptr && !captured->empty();
}

inline bool is_inside_backward() { return torch::autograd::get_current_graph_task_id() != -1; }

// The leaf to whose `.grad` `node` adds, if it does.
inline const at::Tensor* leaf_of(const torch::autograd::Node& node) {
  const auto* accumulator = dynamic_cast<const torch::autograd::AccumulateGrad*>(&node);
  return accumulator != nullptr ? &accumulator->variable : nullptr;
}

inline bool is_bag_lookup(const torch::autograd::Node& node) {
  return node.name() == "EmbeddingBagBackward0";
}

// Whether it is the backward of `embedding`, `embedding_bag` or `index_select`.
inline bool is_lookup(const torch::autograd::Node& node) {
  const std::string name = node.name();
  return name == "EmbeddingBackward0" || name == "IndexSelectBackward0" || is_bag_lookup(node);
}

// Even one from which the engine is hiding for now.
inline bool has_dispatch_mode() { return c10::impl::TorchDispatchModeTLS::stack_len() > 0; }

// Of the first gradient that comes to a lookup's node.
inline int64_t count_incoming_rows(const torch::autograd::Node& node) {
  const c10::SymIntArrayRef shape = node.input_metadata(0).shape_as_dim_vector();
  return c10::multiply_integers(C10_AS_INTARRAYREF_SLOW(shape.slice(0, shape.size() - 1)));
}

// Whether `node` may run a backward of its own. Reentrant checkpoints have no common type, and to
// suspect every Python node would keep models with custom kernels from stepping early.
inline bool may_nest_backward(const torch::autograd::Node& node) {
  return node.name().find("Checkpoint") != std::string::npos;
}

}  // namespace lazyshard::compat
