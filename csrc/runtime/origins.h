#pragma once

#include "csrc/runtime/sharded_storage.h"

// Under DDP, `p.data = origin` makes the two share their memory. A sharded tensor cannot, so an
// edit to the origin would be lost. It is found by its hash instead, and is an error.
//
// Every read looks for one, until the tensor is first written or is found frozen in a backward.
// Each backward looks too: for good if the origin is part of a larger buffer, as an optimizer that
// steps a flat one has it. All of that ends once the program has dropped the origin.

namespace lazyshard {

// `sharded` has just been made from the plain, dense `origin`.
void note_origin(const ShardedStorage& sharded, const at::Tensor& origin);

// Throws if its origin has been edited.
void check_origin(const ShardedStorage& sharded);

// Takes a last look at the origins that nothing else holds, and frees them.
void release_origins();

}  // namespace lazyshard
