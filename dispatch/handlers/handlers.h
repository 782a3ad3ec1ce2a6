#pragma once

#include "dispatch/operands.h"

// One for each Kind of op, and each in a file of its own. See Note [Which ops run on shards].

namespace lazyshard {

// The result shares the storage, and so is lazy too.
void run_view(const Call& call, const Operands& operands);

// The kernel looks at shapes and options only. In a scope, a *_like is sharded.
void run_metadata(const Call& call, const Operands& operands);

// On shards where that gives the same result, and otherwise on whole tensors.
void run_pointwise(const Call& call, const Operands& operands);

// The same, except that autocast's cast of a parameter is lazy.
void run_cast(const Call& call, const Operands& operands);

// To one number, from the owners' partial results. Any other is on whole tensors.
void run_reduction(const Call& call, const Operands& operands);

// cat and stack, with one operand gathered at a time.
void run_concatenation(const Call& call, const Operands& operands);

// set_, resize_ and record_stream concern the storage and not its values.
void run_set(const Call& call, const Operands& operands);
void run_resize(const Call& call, const Operands& operands);
void run_record_stream(const Call& call, const Operands& operands);

// On plain copies, since the kernel goes on using its operands after it returns.
void run_communication(const Call& call, const Operands& operands);

// Every other op: on whole tensors, and a list's items one at a time.
void run_gathered(const Call& call, const Operands& operands);

}  // namespace lazyshard
