#include "csrc/runtime/reduce/grad_votes.h"

#include <numeric>

#include "csrc/runtime/origins.h"
#include "csrc/runtime/reduce/reach.h"
#include "csrc/runtime/reduce/row_gradients.h"
#include "csrc/runtime/reduce/wrappers.h"
#include "csrc/runtime/runtime.h"
#include "csrc/tensor/geometry.h"
#include "csrc/util/hash.h"

namespace lazyshard {
namespace {

// What each rank says of each leaf at the first fence.
enum Opening {
  kAlive,
  kMissing,
  kExpected,
  kKeepsGrad,
  kLocal,
  kSynced,
  kStepsLast,
  kInGraph,
  kHoldsOwn,
  kDense,
  kOpeningFlags
};

// What this rank knows of each parameter, in the order in which the context lists them.
std::vector<Leaf> survey(Runtime& runtime, const Backward& backward) {
  const auto graph = reachable_nodes(backward.roots);
  // A reentrant checkpoint may bring more of a gradient that seems complete.
  const bool nests = !backward.stepped.empty() && std::ranges::any_of(graph, [](const auto* node) {
    return compat::may_nest_backward(*node);
  });
  std::vector<Leaf> leaves;
  leaves.reserve(runtime.parameters.entries().size());
  for (const Parameters::Entry& entry : runtime.parameters.entries()) {
    Leaf& leaf = leaves.emplace_back();
    const at::Tensor tensor(entry.lock());
    if (!is_whole_view(tensor) || &Runtime::of(*ShardedStorage::of(tensor)) != &runtime) {
      continue;
    }
    leaf.tensor = tensor;
    const at::Tensor& variable = leaf.variable = autograd_leaf_of(tensor);
    leaf.shard = ShardedStorage::of(tensor)->shared_shard();
    Shard& shard = *leaf.shard;
    shard.init.end_start();
    check_origin(*ShardedStorage::of(tensor));
    shard.init.follows_origin = shard.init.follows_origin && variable.requires_grad();
    leaf.gradient.parameter = &shard;
    leaf.gradient.dtype = shard.dtype;
    leaf.gradient.transport = shard.gather.unit != nullptr ? shard.gather.unit->transport : nullptr;
    if (!variable.is_leaf()) {
      continue;
    }
    const at::Tensor& grad = tensor.grad();
    leaf.look_at_grad();
    leaf.gradient.dtype =
        variable.grad_dtype().value_or(grad.defined() ? grad.scalar_type() : shard.dtype);
    if (leaf.gradient.dtype != shard.dtype) {
      runtime.store.expect_alike(shard, "the choice of grad_dtype",
                                 static_cast<uint64_t>(leaf.gradient.dtype));
    }
    if (!shard.grad.unsynced) {  // Autograd's own gradients may be views of one another.
      shard.grad.is_aliased = grad.defined() && is_ordinary(grad) && source_of(grad) == nullptr &&
                              grad.is_non_overlapping_and_dense() && grad.storage().use_count() > 1;
    }
    leaf.local =
        variable.requires_grad() && backward.local.contains(variable.unsafeGetTensorImpl());
    leaf.in_graph = variable.requires_grad() && is_awaited(tensor, graph);
    if (!variable.requires_grad() || leaf.local) {
      continue;
    }
    leaf.gradient.awaited = leaf.in_graph;
    // As under DDP, whatever this rank has put in `.grad` is averaged.
    leaf.arrived = grad.defined() && ShardedStorage::of(grad) == nullptr &&
                   !grad.key_set().has(c10::DispatchKey::Python);
    // With several parameters on one storage, the backward may have finished with only one.
    leaf.steps_early = backward.stepped.contains(variable.unsafeGetTensorImpl()) &&
                       !shard.grad.comes_late.value_or(nests) && !shard.grad.tied &&
                       !shard.grad.is_aliased && !shard.is_private &&
                       !has_accumulation_hook(variable);
    if (is_laid_out_like(grad, tensor) && grad.scalar_type() == leaf.gradient.dtype) {
      leaf.kept = grad;
    }
  }
  propose_rows(runtime, leaves, graph);
  return leaves;
}

// The reverse of the order in which the forward first read the parameters, then those that are
// gone.
std::vector<int32_t> arrival_order(const std::vector<Leaf>& leaves) {
  std::vector<int32_t> order(leaves.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater<>(), [&](int32_t index) {
    return leaves[index].shard ? leaves[index].shard->gather.first_use : -1;
  });
  return order;
}

}  // namespace

std::vector<Leaf> vote_on_leaves(Runtime& runtime, const Backward& backward) {
  const auto held = runtime.lock_to_write();
  std::vector<Leaf> leaves = survey(runtime, backward);
  std::vector<bool> flags;
  for (const Leaf& leaf : leaves) {
    const bool alive = leaf.tensor.defined();
    flags.insert(flags.end(),
                 {alive, !alive, leaf.gradient.awaited || leaf.arrived, leaf.kept.defined(),
                  leaf.local, alive && !leaf.local, !leaf.steps_early, leaf.in_graph,
                  leaf.arrived && (!leaf.shard->grad.unsynced || leaf.shard->grad.is_aliased),
                  !leaf.gradient.in_rows});
  }
  uint64_t kept = 0;
  for (const Leaf& leaf : leaves) {
    kept = leaf.kept.defined()
               ? mix(mix(kept, leaf.shard->id()), ShardedStorage::of(leaf.kept)->shard().id())
               : kept;
  }
  append_value(flags, kept);
  std::vector<int32_t> order = arrival_order(leaves);
  flags.push_back(runtime.mesh.is_first() && !std::ranges::is_sorted(order));
  flags = runtime.fences.fence(kBackward, Phase::kBackward, std::move(flags));

  const bool keep_alike = is_one_value(flags, std::ssize(leaves) * kOpeningFlags);
  const bool reorders = flags.back();  // Reductions follow the first rank's order.
  if (reorders) {
    runtime.mesh.broadcast({reinterpret_cast<std::byte*>(order.data()), std::ssize(order) * 4},
                           "for the order of gradients");
  } else {
    std::iota(order.begin(), order.end(), 0);
  }
  std::erase_if(order, [&](int32_t index) { return !flags[index * kOpeningFlags + kAlive]; });
  if (reorders || order.size() < leaves.size()) {
    runtime.parameters.rearrange(order);
  }
  std::vector<Leaf> ordered;
  ordered.reserve(order.size());
  for (const int32_t index : order) {
    Leaf& leaf = ordered.emplace_back(std::move(leaves[index]));
    const auto any = [&](Opening flag) -> bool { return flags[index * kOpeningFlags + flag]; };
    if (any(kLocal) && any(kSynced) && any(kInGraph)) {
      fail_over(runtime, leaf, leaf.local, " is under no_sync on rank ",
                ", but not on every rank. Use no_sync alike on all.");
    }
    leaf.local = any(kLocal) && leaf.shard;
    // The fence has made it private on every rank that has it, or on none.
    const bool is_private = leaf.kept.defined() && ShardedStorage::of(leaf.kept)->is_private();
    const bool differs = is_private || (any(kKeepsGrad) && !keep_alike && !any(kMissing));
    if (differs || leaf.local) {
      leaf.arrived = !leaf.local && (leaf.arrived || leaf.kept.defined());
      leaf.kept.reset();
    }
    leaf.is_common = !any(kHoldsOwn);
    leaf.planned = (any(kExpected) || differs) && !any(kMissing) && !any(kLocal);
    leaf.gradient.in_rows = leaf.planned && !differs && !any(kDense);
    leaf.missing_somewhere = any(kMissing);
    leaf.steps_early = leaf.planned && !any(kStepsLast);
  }
  return ordered;
}

std::vector<bool> GradVotes::cast(Leaves leaves, bool wants_norms, bool failed) {
  std::vector<bool> flags{wants_norms, failed};
  for (const Leaf* leaf : leaves) {
    flags.insert(flags.end(),
                 {leaf->arrived, leaf->late.defined() || leaf->written || leaf->edited(),
                  leaf->disturbed, leaf->arrivals > 0, !leaf->edited()});
  }
  return flags;
}

GradVotes::GradVotes(const std::vector<bool>& flags)
    : any_wants_norms(flags[0]), any_failed(flags[1]) {
  for (size_t next = 2; next < flags.size(); next += 5) {
    leaves.push_back(
        {flags[next], flags[next + 1], flags[next + 2], flags[next + 3], flags[next + 4]});
  }
}

void fail_over(Runtime& runtime, const Leaf& leaf, bool odd, std::string_view before,
               std::string_view after) {
  const std::string who =
      runtime.mesh.first_text(odd ? std::to_string(runtime.channel.global_rank()) : "");
  const std::string name = runtime.mesh.first_text(leaf.shard ? leaf.shard->name : "");
  runtime.watchdog.fail(c10::str(name, before, who, after), Fault::kDisagreement);
}

}  // namespace lazyshard
