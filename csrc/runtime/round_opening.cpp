// The part of a round that finds which gradients this rank expects, and agrees on them with the
// rest.

#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/variable.h>

#include <numeric>

#include "csrc/runtime/round.h"
#include "csrc/tensor/geometry.h"
#include "csrc/tensor/origins.h"

namespace lazyshard {
namespace {

namespace autograd = torch::autograd;

// What each rank says of each leaf at the first fence.
enum Opening {
  kAlive,
  kMissing,
  kExpected,
  kKeepsGrad,
  kLacksGrad,
  kLocal,
  kSynced,
  kStepsLast,
  kOpeningFlags
};

ska::flat_hash_set<const autograd::Node*> reachable_nodes(c10::ArrayRef<at::Tensor> roots) {
  ska::flat_hash_set<const autograd::Node*> seen;
  std::vector<const autograd::Node*> todo;
  const auto visit = [&](const autograd::Node* node) {
    if (node != nullptr && seen.insert(node).second) {
      todo.push_back(node);
    }
  };
  for (const at::Tensor& root : roots) {
    visit(root.grad_fn().get());
  }
  while (!todo.empty()) {
    const autograd::Node* node = todo.back();
    todo.pop_back();
    for (const autograd::Edge& edge : node->next_edges()) {
      visit(edge.function.get());
    }
  }
  return seen;
}

}  // namespace

void Round::survey(const Backward& backward) {
  const auto graph = reachable_nodes(backward.roots);
  // A reentrant checkpoint may bring more of a gradient that seems complete.
  const bool nests = !backward.stepped.empty() && std::ranges::any_of(graph, [](const auto* node) {
    return node->name().find("Checkpoint") != std::string::npos;
  });
  leaves_.reserve(team_->parameters().entries().size());
  for (const Parameters::Entry& entry : team_->parameters().entries()) {
    Leaf& leaf = leaves_.emplace_back();
    const at::Tensor tensor(entry.lock());
    if (!is_whole_view(tensor) || &Team::of(*ShardedStorage::of(tensor)) != team_.get()) {
      continue;
    }
    leaf.tensor = tensor;
    leaf.shard = ShardedStorage::of(tensor)->shared_shard();
    Shard& shard = *leaf.shard;
    shard.end_start();
    check_origin(*ShardedStorage::of(tensor));
    shard.follows_origin = shard.follows_origin && tensor.requires_grad();
    leaf.gradient.parameter = &shard;
    leaf.gradient.dtype = shard.dtype;
    leaf.gradient.collectives = shard.unit != nullptr ? shard.unit->collectives : nullptr;
    if (!tensor.is_leaf()) {
      continue;
    }
    const at::Tensor& grad = tensor.grad();
    look_at_grad(leaf);
    leaf.gradient.dtype =
        tensor.grad_dtype().value_or(grad.defined() ? grad.scalar_type() : shard.dtype);
    if (leaf.gradient.dtype != shard.dtype) {
      team_->ledger().remark(shard, "the choice of grad_dtype",
                             static_cast<uint64_t>(leaf.gradient.dtype));
    }
    if (!shard.unsynced) {  // Autograd's own gradients may be views of one another.
      shard.grad_is_aliased = grad.defined() && is_ordinary(grad) && source_of(grad) == nullptr &&
                              grad.is_non_overlapping_and_dense() && grad.storage().use_count() > 1;
    }
    leaf.local = tensor.requires_grad() && backward.local.contains(tensor.unsafeGetTensorImpl());
    leaf.arrived = !leaf.local && shard.unsynced && grad.defined();
    if (!tensor.requires_grad() || leaf.local) {
      continue;
    }
    // A parameter that was read but is in no graph may be in a reentrant checkpoint.
    const auto existing = autograd::impl::try_get_grad_accumulator(tensor);
    leaf.gradient.awaited = existing ? graph.count(existing.get()) > 0 : shard.used;
    // With several parameters on one storage, the backward may have finished with only one.
    leaf.steps_early = backward.stepped.contains(tensor.unsafeGetTensorImpl()) &&
                       !shard.comes_late.value_or(nests) && !shard.tied && !shard.grad_is_aliased &&
                       !has_accumulation_hook(tensor);
    if (lines_up(grad, tensor) && grad.scalar_type() == leaf.gradient.dtype) {
      leaf.kept = grad;
    }
  }
}

// The reverse of the order in which the forward first read the parameters, then those that are
// gone.
std::vector<int32_t> Round::arrival_order() const {
  std::vector<int32_t> order(leaves_.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater<>(), [&](int32_t index) {
    return leaves_[index].shard ? leaves_[index].shard->first_use : -1;
  });
  return order;
}

void Round::agree_on_leaves() {
  std::vector<bool> flags;
  for (const Leaf& leaf : leaves_) {
    const bool alive = leaf.tensor.defined();
    flags.insert(flags.end(),
                 {alive, !alive, leaf.gradient.awaited || leaf.arrived, leaf.kept.defined(),
                  !leaf.kept.defined(), leaf.local, alive && !leaf.local, !leaf.steps_early});
  }
  std::vector<int32_t> order = arrival_order();
  flags.push_back(team_->mesh().is_first() && !std::ranges::is_sorted(order));
  flags = team_->fence(kBackward, Phase::kBackward, std::move(flags));

  if (flags.back()) {  // Buckets follow the first rank's order.
    team_->mesh().broadcast({reinterpret_cast<std::byte*>(order.data()), std::ssize(order) * 4},
                            "for the order of gradients");
  } else {
    std::iota(order.begin(), order.end(), 0);
  }
  std::erase_if(order, [&](int32_t index) { return !flags[index * kOpeningFlags + kAlive]; });
  if (flags.back() || order.size() < leaves_.size()) {
    team_->parameters().rearrange(order);
  }
  std::vector<Leaf> ordered;
  ordered.reserve(order.size());
  for (const int32_t index : order) {
    Leaf& leaf = ordered.emplace_back(std::move(leaves_[index]));
    const auto any = [&](Opening flag) -> bool { return flags[index * kOpeningFlags + flag]; };
    if (any(kLocal) && any(kSynced)) {
      fail_over(leaf, leaf.local, " is under no_sync on rank ",
                ", but not on every rank. Use no_sync alike on all.");
    }
    leaf.planned = any(kExpected) && !any(kMissing);
    leaf.missing_somewhere = any(kMissing);
    leaf.grads_differ = any(kKeepsGrad) && any(kLacksGrad);
    leaf.steps_early = leaf.planned && !any(kStepsLast);
  }
  leaves_ = std::move(ordered);
}

}  // namespace lazyshard
