#pragma once

#include "csrc/runtime/reduce/leaf.h"

// How averaged gradients reach `.grad`.

namespace lazyshard {

// Opens the write that adds to a leaf's `kept`, and ends those that are open.
void begin_accumulating(Runtime& runtime, Leaf& leaf);
void end_accumulating(Runtime& runtime, Leaves leaves);

// The program has written or replaced `.grad` during the backward. Makes `kept` what it was before,
// and returns that value, flat and in shard order.
at::Tensor take_back_edits(Runtime& runtime, Leaf& leaf);

// Sets a leaf's `.grad`, and returns that one's shard. A write.
Shard& publish(ShardingContext& context, Leaf& leaf);

// Collective. The same for each leaf whose gradient has arrived.
void publish_all(ShardingContext& context, Leaves leaves, bool with_norms);

}  // namespace lazyshard
