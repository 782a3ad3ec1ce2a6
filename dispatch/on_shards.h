#pragma once

#include "dispatch/operands.h"

namespace lazyshard {

// Whether the result of clone, _to_copy or a *_like would be placed and laid out as `anchor` is.
bool keeps_placement(const Call& call, const at::Tensor& anchor);

// Runs a pointwise op on this rank's elements, or a list's items in parts. False, with nothing
// done, if it needs whole tensors. See Note [Which ops run on shards].
bool try_on_shards(const Call& call, const Operands& operands);

}  // namespace lazyshard
