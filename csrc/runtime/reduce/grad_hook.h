#pragma once

#include <c10/util/FunctionRef.h>

#include "csrc/compat/autograd.h"
#include "csrc/runtime/reduce/row_sum.h"

namespace lazyshard {

// Takes a leaf's dense gradients away from autograd for as long as it lives, so that autograd
// accumulates nothing and runs no post-accumulate hook.
class GradHook {
 public:
  using Receiver = std::function<void(const at::Tensor& grad)>;
  using RowReceiver = std::function<void(const RowSum& rows)>;

  // Without a `row_receiver` it takes no rows.
  GradHook(const at::Tensor& leaf, Receiver receiver, RowReceiver row_receiver);
  ~GradHook();
  GradHook(const GradHook&) = delete;
  GradHook& operator=(const GradHook&) = delete;

  // Gives a gradient to the GradHook of `accumulator`, if it has one and nothing else would have
  // seen the gradient on its way there. Autograd would first widen it to the leaf's dtype.
  static bool hand_over(torch::autograd::Node& accumulator, const at::Tensor& grad);
  // If this thread is running a lookup's backward for such a hook, and that takes rows, gives it
  // what `make` returns. See Note [Row gradients].
  static bool hand_over_rows(c10::function_ref<RowSum()> make);

 private:
  class Hook;
  static Hook* find_unwatched(torch::autograd::Node& accumulator);

  at::Tensor leaf_;
  compat::NodePtr accumulator_;
  const torch::autograd::FunctionPreHook* hook_;
  std::unique_ptr<torch::autograd::PostAccumulateGradHook> held_back_;
};

// Whether the user has put a post-accumulate hook on `leaf`, and a call of it if so.
bool has_accumulation_hook(const at::Tensor& leaf);
void run_accumulation_hook(const at::Tensor& leaf);

// Adds `more` to `sum`, which may be undefined.
void add_gradient(at::Tensor& sum, const at::Tensor& more);

}  // namespace lazyshard
