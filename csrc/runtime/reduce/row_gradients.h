#pragma once

#include "csrc/runtime/reduce/leaf.h"
#include "csrc/runtime/reduce/reach.h"

// Note [Row gradients]
// A large table that the graph only looks rows up in has a gradient that is mostly zeros. If that
// is so on every rank, it gets no bucket. Its lookups hand their rows past autograd wherever
// nothing could see the difference, and at the end each rank sends its rows to their owners.
// Whatever comes dense after all is late. A table that has other uses, as under a tied head, keeps
// its bucket, and the rows save it one whole copy.
//
// On a device the host knows how many rows there are, but would have to wait to learn whose. So
// there the rows are all-gathered, and each rank picks out its own. The rows of an offloaded table
// go to the host first. On a 2-D mesh, the ranks that hold copies of a shard then average it as
// usual.

namespace lazyshard {

struct Runtime;

// Sets `takes_rows` and `gradient.in_rows` of the leaves for which this rank would go that way.
void propose_rows(Runtime& runtime, std::span<Leaf> leaves, const Nodes& graph);

// Collective over the ranks that split the table. Adds the average of their `rows` to `out`.
void scatter_rows(Runtime& runtime, Gradient& gradient);

}  // namespace lazyshard
