#pragma once

#include "csrc/runtime/reduce/parameters.h"

namespace lazyshard {

struct Runtime;

// One call of an optimizer's step, as this rank makes it.
struct Step {
  Step(c10::ArrayRef<at::Tensor> parameters, c10::ArrayRef<at::Tensor> states,
       c10::IntArrayRef owners);

  std::vector<at::Tensor> parameters;
  std::vector<Parameters::Entry> states;  // Weak, since the step may replace them.
  std::vector<int64_t> owners;            // Of each state, among the parameters.
  uint64_t settings = 0;                  // A hash of what else it takes from this rank.
  bool keeps_lockstep = true;  // Given the same tensors and settings, all ranks run the same ops.
  bool has_closure = false;
};

// Opens the step's scope on one context, in lockstep if nothing speaks against that. False if this
// rank steps without the others, and so outside any scope.
//
// A step on gradients that are this rank's own is offered like a write. Any other is collective.
bool open_step(Runtime& runtime, const Step& step);

// Makes plain the state of parameters that are no longer sharded.
void release_plain_state(const Step& step);

// Counts the state that is whole as private.
void note_whole_state(const Step& step);

}  // namespace lazyshard
