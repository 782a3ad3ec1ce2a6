#pragma once

#include "dispatch/call.h"

namespace lazyshard {

// Reduces whole sharded tensors to one number each from the owners' partial results, so that only
// numbers move. False, with nothing done, if the call is not of that form.
bool try_reduce_on_shards(const Call& call);

}  // namespace lazyshard
