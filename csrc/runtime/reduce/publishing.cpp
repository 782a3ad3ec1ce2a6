#include "csrc/runtime/reduce/publishing.h"

#include "csrc/runtime/norms.h"
#include "csrc/runtime/runtime.h"
#include "csrc/runtime/tensors.h"
#include "csrc/tensor/geometry.h"

namespace lazyshard {
namespace {

bool is_writable(const at::Tensor& grad) {
  return grad.defined() && is_ordinary(grad) && !grad.requires_grad() && !grad.is_inference() &&
         grad.is_non_overlapping_and_dense();
}

// A plain `.grad` that the program still holds, or that is a view of its buffer, gets the average.
void restore_held_grad(Leaf& leaf) {
  if (!leaf.arrived || !is_writable(leaf.found) || source_of(leaf.found) != nullptr) {
    return;
  }
  at::Tensor held = std::exchange(leaf.found, {});
  if (!leaf.shard->grad.is_aliased) {
    const Parameters::Entry weak(held.getIntrusivePtr());
    held.reset();
    held = at::Tensor(weak.lock());
  }
  if (held.defined()) {
    leaf.tensor.mutable_grad() = held.copy_(plain_copy(leaf.tensor.grad()));
    leaf.shard->grad.restored = held.unsafeGetTensorImpl();
  }
}

}  // namespace

void begin_accumulating(Runtime& runtime, Leaf& leaf) {
  const auto held = runtime.lock_to_write();
  leaf.accumulating = ShardedStorage::of(leaf.kept)->shared_shard();
  ShardStore::copy_leases_out(*leaf.accumulating);
  leaf.accumulating->init.note_write();
  leaf.accumulating->average.sum = AverageState::Sum::kOpen;
  leaf.gradient.sum = leaf.accumulating.get();
}

// The new version comes last, so that until then the owners answer for the old one.
void end_accumulating(Runtime& runtime, Leaves leaves) {
  std::vector<ShardPtr> ended;
  std::vector<StoredShard*> shards;
  for (Leaf* leaf : leaves) {
    if (leaf->accumulating) {
      leaf->gradient.sum = nullptr;
      shards.push_back(ended.emplace_back(std::move(leaf->accumulating)).get());
    }
  }
  if (!shards.empty()) {
    const std::lock_guard held(runtime.lock);
    runtime.store.begin_version(shards, kBackward, /*in_place=*/true);
    runtime.end_write(shards);
    for (const ShardPtr& shard : ended) {
      shard->average.sum = AverageState::Sum::kNone;
    }
  }
}

at::Tensor take_back_edits(Runtime& runtime, Leaf& leaf) {
  const auto held = runtime.lock_to_write();
  const at::Tensor before = runtime.gathers.request_whole(*leaf.accumulating);
  if (!leaf.found.is_same(leaf.kept) && ShardedStorage::of(leaf.kept) != nullptr) {
    const at::Tensor taken = std::exchange(leaf.kept, leaf.kept.variable_data());
    rebind(taken, plain_copy(taken));  // The program may hold what it took out.
  }
  runtime.privates.end(*leaf.accumulating);
  return to_shard_order(before, leaf.shard->layout);
}

Shard& publish(ShardingContext& context, Leaf& leaf) {
  const auto held = context.runtime().lock_to_write();
  Shard& parameter = *leaf.shard;
  if (!leaf.kept.defined()) {
    at::Tensor out = leaf.gradient.out;
    if (!out.defined()) {
      out = allocate_elements(0, leaf.gradient.dtype, parameter.device, parameter.offloaded);
    }
    auto shard = std::make_shared<Shard>("the gradient of " + parameter.name, parameter.layout,
                                         std::move(out), parameter.device, parameter.counters);
    const at::Tensor average =
        context.create(std::move(shard), leaf.tensor.sizes(), leaf.tensor.strides(), kBackward);
    // The program may hold what was there. What it put there itself stays whole afterwards.
    const bool keeps_identity = is_writable(leaf.found) && !parameter.grad.is_aliased &&
                                (parameter.grad.unsynced || leaf.steps_early);
    const bool was_sharded = is_laid_out_like(leaf.found, average) &&
                             leaf.found.dtype() == average.dtype() &&
                             ShardedStorage::of(leaf.found)->is_gradient();
    if (was_sharded) {
      ShardedStorage::of(leaf.found)->swap_shards(*ShardedStorage::of(average));
    } else if (keeps_identity) {
      rebind(leaf.found, average);
    }
    leaf.tensor.mutable_grad() = was_sharded || keeps_identity ? leaf.found : average;
  } else if (leaf.edited()) {
    leaf.tensor.mutable_grad() = leaf.kept;
  }
  parameter.grad.unsynced = false;
  Shard& gradient = ShardedStorage::of(leaf.tensor.grad())->shard();
  gradient.average.is_gradient = true;
  gradient.average.is_common = !leaf.is_uneven && leaf.is_common;
  parameter.counters->averages += leaf.is_uneven ? 0 : 1;
  parameter.counters->is_uneven = leaf.is_uneven;
  return gradient;
}

void publish_all(ShardingContext& context, Leaves leaves, bool with_norms) {
  Runtime& runtime = context.runtime();
  std::vector<StoredShard*> shards;
  for (Leaf* leaf : leaves) {
    if (leaf->arrived) {
      shards.push_back(&publish(context, *leaf));
    } else if (leaf->shard && !leaf->local) {
      leaf->shard->grad.unsynced = false;
    }
  }
  // Once a rank has asked for gradient norms, as clipping does, one collective here answers them
  // in advance.
  if (with_norms && !shards.empty()) {
    const auto held = runtime.lock_to_write();
    const std::vector<Statistic> norms = reduce_norms(runtime, shards, 2);
    for (size_t index = 0; index < shards.size(); ++index) {
      runtime.store.set_norm(*shards[index], norms[index]);
    }
  }
  for (Leaf* leaf : leaves) {
    restore_held_grad(*leaf);
  }
}

}  // namespace lazyshard
