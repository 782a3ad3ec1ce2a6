#pragma once

#include "dispatch/call.h"

namespace lazyshard {

// Whether the result of clone, _to_copy or a *_like would be placed and laid out as `anchor` is.
bool keeps_placement(const Call& call, const at::Tensor& anchor);

// The operand that decides how one item of a pointwise op is split among the ranks. Undefined if
// that item cannot run on shards. See Note [Which ops run on shards].
at::Tensor anchor_of(const Call& call, size_t item);

// Runs the op on this rank's elements. There is an anchor for each item, and all are of one team.
void run_on_shards(const Call& call, std::span<const at::Tensor> anchors);

}  // namespace lazyshard
