#pragma once

#include "dispatch/call.h"

namespace lazyshard {

// Where an op needs only some rows of a sharded operand or a lazy cast, puts a plain tensor of
// those in its place. See Note [Row reads].
// Returns the contexts of what it has read on a device, which are to confirm that after the op.
std::vector<std::shared_ptr<ShardingContext>> replace_with_rows(const Call& call);

}  // namespace lazyshard
