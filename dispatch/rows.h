#pragma once

#include "dispatch/call.h"

namespace lazyshard {

// Whether it is of an `embedding_bag` with mode="max", which notes the row that won by its number.
inline bool takes_maxima(const Call& call) {
  constexpr int64_t kMaxMode = 2;
  const c10::IValue mode = call.named("mode");
  return mode.isInt() && mode.toInt() == kMaxMode;
}

// Where an op needs only some rows of a sharded operand or a lazy cast, puts a plain tensor of
// those in its place. See Note [Row reads].
// Returns the contexts of what it has read on a device, which are to confirm that after the op.
std::vector<std::shared_ptr<ShardingContext>> replace_with_rows(const Call& call);

}  // namespace lazyshard
