#pragma once

#include "dispatch/operands.h"

// The ways to run an op on whole tensors.

namespace lazyshard {

// Pins the sharded operands, runs the op and reshards, on exceptions too.
void run_pinned(const Call& call);

enum class Copy {
  kWritten,       // The rest are pinned.
  kWrittenAlone,  // The same, for a write that the other ranks have declined.
  kAll,           // For a kernel that may keep its operands.
};

// Runs the op on plain copies of sharded operands. Of those that it writes, each rank keeps its
// part, or all of it if the ranks' differ.
void run_on_copies(const Call& call, Copy which);

// One of those two, by whether the op writes a sharded operand.
void run_on_whole_tensors(const Call& call, const Operands& operands);

}  // namespace lazyshard
