#pragma once

#include "dispatch/call.h"

// Ops over lists whose items are independent, such as _foreach_add_.

namespace lazyshard {

// How many items a per-item op has; 1 for any other.
size_t item_count(const Call& call);

// Whether every list has that many. If not, the kernel has an error to raise.
bool lists_match(const Call& call);

// The items that can run on shards together, and for each the operand that decides its split.
struct Anchors {
  std::vector<int64_t> items;
  std::vector<at::Tensor> tensors;
};
// Those to which `anchor_of` gives a sharded tensor, as far as they are stored with the first.
Anchors find_anchors(const Call& call, at::Tensor (*anchor_of)(const Call&, size_t item));

// Runs the op anew in parts: `together` as one, and each other item alone, so that a read stays
// within the gather cache. False, with nothing done, if the op has no such parts.
bool try_in_parts(const Call& call, const std::vector<int64_t>& together);

}  // namespace lazyshard
