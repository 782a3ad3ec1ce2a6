#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/function_hook.h>

#include <span>
#include <unordered_set>

namespace lazyshard {

// The leaves whose gradients are averaged, in an order that all ranks share. It does not keep them
// alive; one that is gone everywhere is dropped at the next backward.
class Parameters {
 public:
  using Entry = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

  void add(const at::Tensor& tensor);
  bool contains(const at::Tensor& tensor) const {
    return index_.contains(tensor.unsafeGetTensorImpl());
  }
  // Keeps the entries at `positions`, in that order.
  void rearrange(std::span<const int32_t> positions);
  const std::vector<Entry>& entries() const { return entries_; }

 private:
  std::vector<Entry> entries_;
  std::unordered_set<const c10::TensorImpl*> index_;
};

// Fires only if autograd itself accumulates into a sharded parameter, which means that backward
// ran outside a BackwardPass and the gradient is one rank's alone.
class StrayBackwardCheck : public torch::autograd::PostAccumulateGradHook {
 public:
  explicit StrayBackwardCheck(const at::Tensor& carrier) : carrier_(carrier.getIntrusivePtr()) {}
  StrayBackwardCheck() = default;

  void operator()(const at::Tensor& leaf) override;

 private:
  std::optional<Parameters::Entry> carrier_;  // If the leaf is a wrapper. See Note [Wrappers].
};

}  // namespace lazyshard
