#pragma once

#include "csrc/runtime/round.h"

// Stretches of a program that all ranks run together, across every team of the process. They are
// pairs of calls, not guards, so that Python can open and close them.

namespace lazyshard {

// A collective scope on the teams of the sharded tensors among `tensors`.
void enter_scope(std::string_view topic, c10::ArrayRef<at::Tensor> tensors);
// The scope of an optimizer's step. It refuses gradients that no_sync has left unaveraged.
void enter_step(c10::ArrayRef<at::Tensor> parameters);
// A collective scope on every team.
void enter_scope(std::string_view topic);
// Closes this thread's innermost scope.
void leave_scope(bool completed);

// This thread is about to start a collective of the program's own.
void before_collective(c10d::ProcessGroup& group, std::string_view op);

// Steps out of all of this thread's scopes, as for an optimizer's closure, and back in.
void suspend_scopes();
void resume_scopes(bool completed);

// A round on every team that has parameters. One thread at a time.
void begin_backward(const Backward& backward);
void end_backward(bool completed);
// How many of this thread's have begun and not ended.
int64_t count_open_rounds();

}  // namespace lazyshard
