#pragma once

#include <c10/util/flat_hash_map.h>

#include "csrc/compat/autograd.h"
#include "csrc/runtime/scopes.h"

// What a backward can reach on this rank, and so whether it needs the others.

namespace lazyshard {

using Nodes = ska::flat_hash_set<const torch::autograd::Node*>;
Nodes reachable_nodes(c10::ArrayRef<at::Tensor> roots);

// Adds the parameters of the native no_sync guards.
void add_unsynced(Backward::Set& local);

struct Reach {
  bool averages = false;  // It reaches a parameter whose gradient is averaged. The rest is unset.
  bool may_average = false;  // There is such a parameter, which another rank's backward may reach.
  bool nests = false;        // A reentrant checkpoint may hide more.
  bool has_local = false;    // It reaches one that is under no_sync.
  std::vector<at::Tensor> others{};  // The leaves that are no sharded model's.
};
Reach find_reach(c10::ArrayRef<at::Tensor> roots, Backward::Set local);

// Whether that backward needs no other rank. `has_other_model` says that some of `others` are an
// unsharded model's parameters. A loss that reaches no model at all may stand in for one that does,
// so it waits to see what the other ranks do.
bool is_alone(const Reach& reach, bool has_other_model);

// Readies one context for a backward that this rank makes alone.
void begin_alone(Runtime& runtime, const Backward& backward);

// Lets autograd add to the `.grad` of a sharded parameter under no_sync, as to any other.
void keep_gradient_local(const at::Tensor& parameter, bool is_reached);
// Whether a backward over `graph` is likely to give a sharded parameter a gradient.
bool is_awaited(const at::Tensor& parameter, const Nodes& graph);

}  // namespace lazyshard
