#pragma once

#include "dispatch/call.h"

namespace lazyshard {

// Runs one op whose operands may be sharded. See Note [Which ops run on shards].
void run_sharded(const Call& call);

// The same for a kernel that ranks above the key and cannot be trusted with a sharded operand.
void run_above_key(const Call& call);

}  // namespace lazyshard
