#pragma once

#include "dispatch/call.h"

// See Note [Fingerprints].

namespace lazyshard {

// Adds a call's arguments that are no tensors: numbers, flags and texts, and lists of those.
void add_numbers(const Call& call, OperandHashes& operands);

// Adds which sharded tensor that is, as it now stands.
void add_sharded(const at::Tensor& tensor, OperandHashes& operands, size_t item);

}  // namespace lazyshard
