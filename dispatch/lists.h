#pragma once

#include "dispatch/call.h"

// Ops over lists whose items are independent, such as _foreach_add_.

namespace lazyshard {

// How many items a per-item op has; 1 for any other.
size_t item_count(const Call& call);

// Whether every list has that many. If not, the kernel has an error to raise.
bool lists_match(const Call& call);

// Passes the op to `run` in parts: `together` as one, and each other item alone, so that a read
// stays within the window.
void run_in_parts(const Call& call, const std::vector<int64_t>& together, void (*run)(const Call&));

}  // namespace lazyshard
