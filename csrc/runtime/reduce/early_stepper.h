#pragma once

#include <ATen/ThreadLocalState.h>

#include "csrc/runtime/reduce/leaf.h"
#include "csrc/runtime/scopes.h"

namespace lazyshard {

// step_in_backward: updates parameters, and frees their gradients, while the backward goes on.
class EarlyStepper {
 public:
  // Make it on the program's thread, with no guard of the engine's in force.
  EarlyStepper(ShardingContext& context, const Backward& backward)
      : context_(context), step_(backward.step) {}

  // Asks the reducer for a step after each of a few groups of leaves.
  void plan(Leaves leaves);
  // This rank's backward has failed. It still joins each step's fence, and stops every rank's step.
  void give_up() { failed_ = true; }

 private:
  void step(Reducer& reducer, Leaves leaves);

  ShardingContext& context_;
  const Backward::Visit step_;
  const at::ThreadLocalState programs_state_;
  bool failed_ = false;
};

}  // namespace lazyshard
