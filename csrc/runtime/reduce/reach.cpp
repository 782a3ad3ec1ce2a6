#include "csrc/runtime/reduce/reach.h"

#include "csrc/runtime/guards/no_sync.h"
#include "csrc/runtime/reduce/wrappers.h"
#include "csrc/runtime/registry.h"
#include "csrc/runtime/runtime.h"
#include "csrc/runtime/setup/native_models.h"
#include "csrc/runtime/tensors.h"
#include "csrc/util/hash.h"

namespace lazyshard {
namespace {

// Depth first, until `goes_on` returns false for a node.
Nodes walk_graph(c10::ArrayRef<at::Tensor> roots,
                 c10::function_ref<bool(const torch::autograd::Node&)> goes_on) {
  Nodes seen;
  std::vector<const torch::autograd::Node*> todo;
  bool going = true;
  const auto visit = [&](const torch::autograd::Node* node) {
    if (going && node != nullptr && seen.insert(node).second) {
      todo.push_back(node);
      going = goes_on(*node);
    }
  };
  for (const at::Tensor& root : roots) {
    const bool is_leaf = root.is_leaf() && root.requires_grad();
    visit(is_leaf ? compat::existing_grad_accumulator(root).get() : root.grad_fn().get());
  }
  while (going && !todo.empty()) {
    const torch::autograd::Node* node = todo.back();
    todo.pop_back();
    for (const torch::autograd::Edge& edge : node->next_edges()) {
      visit(edge.function.get());
    }
  }
  return seen;
}

bool has_averaged_parameter(const Runtime& runtime, const Backward::Set& local) {
  const auto is_averaged = [&](const Parameters::Entry& entry) {
    const at::Tensor tensor(entry.lock());  // Another rank may still have one that is gone.
    const at::Tensor& leaf = autograd_leaf_of(tensor);
    return !leaf.defined() || (leaf.requires_grad() && !local.contains(leaf.unsafeGetTensorImpl()));
  };
  return std::ranges::any_of(runtime.parameters.entries(), is_averaged) ||
         std::ranges::any_of(runtime.replicas.entries(), is_averaged);
}

}  // namespace

Nodes reachable_nodes(c10::ArrayRef<at::Tensor> roots) {
  return walk_graph(roots, [](const torch::autograd::Node&) { return true; });
}

void add_unsynced(Backward::Set& local) {
  for (const at::Tensor& parameter : NoSync::all_parameters()) {
    local.insert(parameter.unsafeGetTensorImpl());
  }
}

Reach find_reach(c10::ArrayRef<at::Tensor> roots, Backward::Set local) {
  add_unsynced(local);
  const auto contexts = working_contexts();
  Reach reach;
  const auto note_leaf = [&](const at::Tensor& leaf) {
    const auto has_it = [&](const auto& context) {
      const Runtime& runtime = context->runtime();
      const at::Tensor& tensor = carrier_of(leaf);
      return (runtime.parameters.contains(tensor) && ShardedStorage::of(tensor) != nullptr) ||
             runtime.replicas.contains(leaf) || find_native_parameter(leaf);
    };
    if (local.contains(leaf.unsafeGetTensorImpl())) {
      reach.has_local = true;
    } else if (std::ranges::any_of(contexts, has_it)) {
      reach.averages = true;
    } else {
      reach.others.push_back(leaf);
    }
  };
  for (const at::Tensor& root : roots) {
    if (root.is_leaf()) {
      note_leaf(root);
    }
  }
  walk_graph(roots, [&](const torch::autograd::Node& node) {
    if (!node.next_edges().empty()) {
      reach.nests = reach.nests || compat::may_nest_backward(node);
    } else if (const at::Tensor* leaf = compat::leaf_of(node)) {
      note_leaf(*leaf);
    }
    return !reach.averages;
  });
  if (reach.averages) {
    return {.averages = true};
  }
  reach.may_average = std::ranges::any_of(contexts, [&](const auto& context) {
    return has_averaged_parameter(context->runtime(), local);
  });
  return reach;
}

bool is_alone(const Reach& reach, bool has_other_model) {
  if (reach.averages || !reach.may_average || reach.nests || reach.has_local) {
    return !reach.averages && !(reach.may_average && reach.nests);
  }
  for (const auto& context : working_contexts()) {
    Runtime& runtime = context->runtime();
    if (runtime.mesh.size() == 1 || !has_averaged_parameter(runtime, {})) {
      continue;
    }
    const auto held = runtime.lock_to_write();
    if (!has_other_model && runtime.joins_backward()) {
      return false;
    }
    runtime.mesh.write_offers().count_lone_backward();
  }
  return true;
}

// A parameter that was read but is in no graph may be in a reentrant checkpoint.
bool is_awaited(const at::Tensor& parameter, const Nodes& graph) {
  const auto existing = compat::existing_grad_accumulator(autograd_leaf_of(parameter));
  return existing ? graph.count(existing.get()) > 0
                  : ShardedStorage::of(parameter)->shard().gather.used;
}

void keep_gradient_local(const at::Tensor& parameter, bool is_reached) {
  ShardedStorage::of(parameter)->shard().grad.unsynced = true;
  if (is_reached) {
    unshard_gradient(parameter);
  }
}

void begin_alone(Runtime& runtime, const Backward& backward) {
  const Nodes graph = backward.local.empty() ? Nodes() : reachable_nodes(backward.roots);
  for (const Parameters::Entry& entry : runtime.parameters.entries()) {
    const at::Tensor tensor(entry.lock());
    const at::Tensor& leaf = autograd_leaf_of(tensor);
    if (ShardedStorage::of(tensor) != nullptr && leaf.requires_grad() && leaf.is_leaf() &&
        backward.local.contains(leaf.unsafeGetTensorImpl())) {
      keep_gradient_local(tensor, is_awaited(tensor, graph));
    }
  }
  // Only a fence frees a model that has been dropped, and there may be no other.
  const auto is_dropped = [](const StoredShardPtr& shard) {
    return shard->is_freed() && shard->has_home();
  };
  const auto held = runtime.lock_to_write();
  if (std::ranges::any_of(runtime.store.shards(), is_dropped) &&
      runtime.agree_on_write(hash_text("a release"))) {
    runtime.fences.check_in("the release of a model");
  }
}

}  // namespace lazyshard
