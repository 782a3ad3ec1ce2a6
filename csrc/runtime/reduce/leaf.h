#pragma once

#include "csrc/control/mesh.h"
#include "csrc/runtime/reduce/grad_hook.h"
#include "csrc/runtime/reduce/reducer.h"

namespace lazyshard {

// One sharded parameter's part in one backward.
struct Leaf {
  // Returns whether the program has assigned or written `.grad` since the last look.
  bool look_at_grad() {
    const at::Tensor& grad = tensor.grad();
    const uint32_t version = grad.defined() && !grad.is_inference() ? grad._version() : 0;
    const bool changed = !grad.is_same(found) || version != found_version;
    found = grad;
    found_version = version;
    return changed;
  }

  bool edited() const { return unedited.defined(); }
  bool is_wrapped() const { return !variable.is_same(tensor); }

  at::Tensor tensor;    // Undefined if this rank has dropped or unsharded it.
  at::Tensor variable;  // Autograd's leaf: `tensor`, or its wrapper. See Note [Wrappers].
  ShardPtr shard;
  bool in_graph = false;
  bool takes_rows = false;  // From its lookups. See Note [Row gradients].

  // What the ranks have agreed at the start.
  bool local = false;    // It is under no_sync.
  bool planned = false;  // It has a place in the buckets.
  bool steps_early = false;
  bool missing_somewhere = false;
  bool is_common = false;  // No rank's `.grad` is a plain tensor, which might stay there.
  bool is_uneven = false;  // See Backward.

  // The new gradient.
  std::unique_ptr<GradHook> hook;
  Gradient gradient;
  at::Tensor late;  // What came after its bucket had left.
  int arrivals = 0;
  bool arrived = false;
  bool stepped = false;

  // What was in `.grad`.
  at::Tensor kept;        // The sharded one that this backward adds to,
  ShardPtr accumulating;  // and its shard, while that goes on.
  at::Tensor found;       // `.grad` as this backward last saw it,
  uint32_t found_version = 0;
  bool taken = false;      // whether that is part of the average,
  bool disturbed = false;  // and whether the program has changed it since.
  at::Tensor unedited;     // If it did so to `kept` in time, what that held before.
  bool written = false;    // No rank expected a gradient, and the backward has assigned one.
};

using Leaves = std::span<Leaf* const>;

}  // namespace lazyshard
