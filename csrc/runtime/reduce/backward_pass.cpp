#include "csrc/runtime/reduce/backward_pass.h"

#include <ATen/ops/empty_strided.h>
#include <ATen/ops/zeros_like.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "csrc/compat/sparse.h"
#include "csrc/compat/subclass_guard.h"
#include "csrc/device/no_dispatch_guard.h"
#include "csrc/runtime/pin.h"
#include "csrc/runtime/reduce/publishing.h"
#include "csrc/runtime/reduce/reach.h"
#include "csrc/runtime/reduce/replicas.h"
#include "csrc/runtime/runtime.h"
#include "csrc/runtime/tensors.h"
#include "csrc/tensor/geometry.h"

namespace lazyshard {
namespace {

at::Tensor flat_gradient(const at::Tensor& grad, const at::Tensor& parameter) {
  make_cast_plain(grad);
  at::Tensor plain = ShardedStorage::of(grad) != nullptr ? plain_copy(grad) : grad;
  plain = plain.layout() == at::kStrided ? plain : plain.to_dense();
  return to_shard_order(flatten_like(plain.to(parameter.device()), parameter),
                        ShardedStorage::of(parameter)->meta().layout);
}

// Under a dispatch mode, passes the gradient through the ops that AccumulateGrad would have run.
at::Tensor as_modes_expect(const at::Tensor& grad, const at::Tensor& parameter, bool has_grad) {
  at::Tensor result;
  if (has_grad && grad.key_set().has(c10::DispatchKey::Python)) {
    const compat::SubclassGuard hidden;
    result = at::zeros_like(grad);
  } else if (has_grad) {
    const NoDispatchGuard hidden;
    result = at::empty_strided(parameter.sizes(), parameter.strides(),
                               grad.options().layout(at::kStrided))
                 .zero_();
  }
  compat::accumulate_grad(parameter, result, grad);
  return result;
}

}  // namespace

BackwardPass::BackwardPass(std::shared_ptr<ShardingContext> context, const Backward& backward)
    : context_(std::move(context)),
      runtime_(context_->runtime()),
      local_(backward.local),
      unwrap_(backward.unwrap),
      wrap_(backward.wrap) {
  if (!backward.stepped.empty()) {
    stepper_.emplace(*context_, backward);
  }
  const NoDispatchGuard hidden;
  leaves_ = vote_on_leaves(runtime_, backward);
  runtime_.watchdog.or_fail(kBackward, [&] {
    std::vector<Gradient*> planned;
    for (Leaf& leaf : leaves_) {
      all_.push_back(&leaf);
      leaf.is_uneven = backward.is_uneven;
      if (leaf.local) {
        keep_gradient_local(leaf.tensor, leaf.in_graph);
      } else if (leaf.planned) {
        prepare(leaf);
        planned.push_back(&leaf.gradient);
      }
    }
    if (stepper_) {
      stepper_->plan(all_);
    }
    reducer_.emplace(runtime_, planned);
  });
  for (Leaf& leaf : leaves_) {
    if (leaf.shard && !leaf.local && leaf.variable.requires_grad() && leaf.variable.is_leaf()) {
      const auto take_rows = [this, &leaf](const RowSum& rows) { accept(leaf, {}, rows); };
      leaf.hook = std::make_unique<GradHook>(
          leaf.variable, [this, &leaf](const at::Tensor& grad) { arrive(leaf, grad); },
          leaf.takes_rows ? take_rows : GradHook::RowReceiver());
    }
  }
}

BackwardPass::~BackwardPass() { end_accumulating(runtime_, all_); }

// Decides where a leaf's average goes. Every rank comes here for the same leaves.
void BackwardPass::prepare(Leaf& leaf) {
  if (leaf.missing_somewhere) {
    fail_over(runtime_, leaf, !leaf.tensor.defined(), " has a gradient, but rank ",
              " has dropped or unsharded it. Keep the model on every rank.");
  }
  Gradient& gradient = leaf.gradient;
  if (gradient.transport == nullptr) {
    const auto held = runtime_.lock_to_write();
    gradient.transport = &runtime_.transports.for_device(leaf.shard->device);
  }
  if (leaf.kept.defined()) {
    begin_accumulating(runtime_, leaf);
    gradient.out = leaf.accumulating->data();
    gradient.accumulate = gradient.adds_to_earlier = leaf.taken = true;
  } else if (!gradient.awaited) {
    take_plain_grad(leaf);
  }
}

// As under DDP, what `.grad` holds when the new gradient comes is averaged with it. A layer's
// backward may have put its own there.
void BackwardPass::take_plain_grad(Leaf& leaf) {
  const bool changed = leaf.look_at_grad();
  if (leaf.accumulating && leaf.accumulating->average.sum == AverageState::Sum::kOpen &&
      (changed || leaf.accumulating->is_private)) {  // The shards hold the old value already.
    streams_[leaf.shard->device].overtake(leaf.shard->device);
    leaf.late = leaf.found.defined() ? flat_gradient(leaf.found, leaf.tensor) : at::Tensor();
    leaf.unedited = take_back_edits(runtime_, leaf);
    leaf.arrived = leaf.arrived || leaf.late.defined();
    return;
  }
  leaf.disturbed = leaf.disturbed || (changed && leaf.taken) ||
                   (leaf.accumulating && leaf.accumulating->is_private);
  if (!leaf.taken && leaf.found.defined()) {
    TORCH_CHECK(
        !leaf.found.key_set().has(c10::DispatchKey::Python), "lazyshard: on rank ",
        context_->global_rank(), ", the .grad of ", leaf.shard->name,
        " is a tensor subclass, which cannot be averaged. Set it to None before backward().");
    streams_[leaf.shard->device].overtake(leaf.shard->device);
    add_gradient(leaf.gradient.started ? leaf.late : leaf.gradient.dense,
                 flat_gradient(leaf.found, leaf.tensor));
    leaf.taken = true;
    leaf.arrived = leaf.arrived || changed || leaf.gradient.awaited;
  }
}

void BackwardPass::arrive(Leaf& leaf, const at::Tensor& grad) {
  TORCH_CHECK(!(c10::GradMode::is_enabled() && grad.requires_grad()), "lazyshard: on rank ",
              context_->global_rank(), ", backward(create_graph=True) reached ", leaf.shard->name,
              ", whose averaged gradient cannot carry a graph. Use torch.autograd.grad, or pass "
              "inputs= to backward.");
  TORCH_CHECK(leaf.variable.grad_dtype() || grad.element_size() <= size_of(leaf.gradient.dtype),
              "lazyshard: on rank ", context_->global_rank(), ", the gradient of ",
              leaf.shard->name, " is ", grad.scalar_type(),
              " and its grad_dtype is None. Set grad_dtype to that dtype.");
  const auto is_subclass = [](const at::Tensor& tensor) {
    return tensor.key_set().has(c10::DispatchKey::Python);
  };
  at::Tensor seen =
      c10::impl::dispatch_mode_enabled() && (leaf.is_wrapped() || !is_subclass(grad))
          ? as_modes_expect(grad, leaf.variable, leaf.arrived || leaf.tensor.grad().defined())
          : grad;
  if (leaf.is_wrapped() && is_subclass(seen)) {
    seen = unwrap_(leaf.variable, seen);
  }
  TORCH_CHECK(!is_subclass(seen), "lazyshard: on rank ", context_->global_rank(),
              ", the gradient of ", leaf.shard->name,
              " is a tensor subclass, which cannot be averaged. Use torch.autograd.grad.");
  const NoDispatchGuard hidden;
  if (leaf.gradient.in_rows && seen.is_cpu() && seen.layout() == at::kSparse &&
      seen.sparse_dim() == 1) {
    const auto [indices, values] = compat::sparse_terms(seen);
    accept(leaf, {}, {indices[0].clone(), values.clone()});
  } else {
    accept(leaf, flat_gradient(seen, leaf.tensor), {});
  }
}

// A gradient that is either `flat` or in `rows`.
void BackwardPass::accept(Leaf& leaf, at::Tensor flat, const RowSum& rows) {
  const NoDispatchGuard hidden;
  const std::lock_guard lock(mutex_);
  streams_[leaf.shard->device].overtake(leaf.shard->device);  // A bucket starts from any of them.
  if (leaf.planned) {
    take_plain_grad(leaf);
  }
  if (leaf.accumulating) {
    leaf.accumulating->average.sum = AverageState::Sum::kClosed;
  }
  if (leaf.gradient.in_rows) {
    reducer_->allocate_out(leaf.gradient);
  }
  if (rows.defined() && leaf.gradient.in_rows && !leaf.edited()) {
    leaf.gradient.rows.push_back(rows);
  } else {
    if (rows.defined()) {
      flat = rows.widen(leaf.gradient.dtype).to_dense(leaf.tensor.size(0)).view(-1);
    }
    const bool is_in_time = leaf.planned && !leaf.gradient.started && !leaf.edited();
    add_gradient(is_in_time ? leaf.gradient.dense : leaf.late, flat);
  }
  leaf.arrived = true;
  ++leaf.arrivals;
  leaf.gradient.awaited = false;
  reducer_->start_ready();
}

void BackwardPass::finish(bool completed) {
  const NoDispatchGuard hidden;
  {
    const std::lock_guard held(runtime_.lock);
    for (const Leaf& leaf : leaves_) {
      if (leaf.shard) {
        leaf.shard->gather.used = leaf.shard->gather.read_in_full = false;
      }
    }
  }
  for (Leaf& leaf : leaves_) {
    leaf.hook.reset();
  }
  runtime_.watchdog.or_fail(kBackward, [&] {
    if (completed) {
      take_remaining_grads();
    } else {
      give_up();
    }
    for (auto& [device, streams] : streams_) {
      streams.overtake(device);
    }
    reducer_->start_rest();
  });
  const GradVotes votes(
      runtime_.fences.fence("the end of backward()", Phase::kForward,
                            GradVotes::cast(all_, runtime_.wants_gradient_norms, !completed)));
  runtime_.watchdog.or_fail(kBackward, [&] { reducer_->finish(); });
  if (votes.any_failed) {
    abandon(completed);
    return;
  }
  runtime_.watchdog.or_fail(kBackward, [&] {
    for (Leaf& leaf : leaves_) {
      reducer_->average_rows(leaf.gradient);
    }
  });
  const std::vector<Leaf*> late = apply_votes(votes);
  runtime_.watchdog.or_fail(kBackward, [&] {
    reduce_late(late);
    end_accumulating(runtime_, all_);
    publish_all(*context_, all_, votes.any_wants_norms);
    average_replicas(runtime_, local_);
  });
}

// What the program has put in `.grad` by itself since the hooks last looked.
void BackwardPass::take_remaining_grads() {
  for (Leaf& leaf : leaves_) {
    if (!leaf.shard || leaf.local || leaf.stepped || !leaf.variable.is_leaf()) {
      continue;
    }
    if (leaf.planned) {
      take_plain_grad(leaf);
    } else if (leaf.look_at_grad() && !leaf.found.is_same(leaf.kept)) {
      leaf.disturbed = leaf.kept.defined();
      leaf.written = leaf.found.defined() && leaf.variable.requires_grad();
      leaf.arrived = leaf.arrived || leaf.written;
    }
  }
}

// This rank's backward has raised, perhaps for lack of memory, so it frees what it can.
void BackwardPass::give_up() {
  reducer_->give_up();
  if (stepper_) {
    stepper_->give_up();
  }
  for (Leaf& leaf : leaves_) {
    leaf.gradient.dense = leaf.late = at::Tensor();
    leaf.gradient.rows.clear();
  }
}

// Collective. Some rank's backward has raised, and now the others' do.
void BackwardPass::abandon(bool completed) {
  end_accumulating(runtime_, all_);
  for (Leaf& leaf : leaves_) {
    leaf.arrived = false;
  }
  const std::string who =
      runtime_.mesh.first_text(completed ? "" : std::to_string(context_->global_rank()));
  TORCH_CHECK_WITH(DistError, !completed, "lazyshard: backward() raised an error on rank ", who,
                   ", so the gradients are incomplete. To go on, catch the error on every rank "
                   "and call zero_grad.");
}

// Returns the leaves that need another reduction.
std::vector<Leaf*> BackwardPass::apply_votes(const GradVotes& votes) {
  std::vector<Leaf*> late;
  for (size_t index = 0; index < leaves_.size(); ++index) {
    Leaf& leaf = leaves_[index];
    const GradVotes::OfLeaf& vote = votes.leaves[index];
    if (vote.late && leaf.stepped) {
      fail_over(runtime_, leaf, leaf.late.defined(),
                " was stepped inside backward(), and then on rank ",
                " more of its gradient came from a nested backward. Checkpoint with "
                "use_reentrant=False, or step after backward().");
    }
    if (vote.disturbed && vote.arrived) {
      fail_over(runtime_, leaf, leaf.disturbed, " had its .grad replaced or written on rank ",
                " while backward() was averaging it. Return that term from the backward, or edit "
                ".grad afterwards.");
    }
    leaf.arrived = vote.arrived && !leaf.stepped;
    if (leaf.shard) {
      leaf.shard->grad.was_reached = vote.reached;
    }
    if (leaf.shard && vote.arrived) {
      std::optional<bool>& comes_late = leaf.shard->grad.comes_late;
      comes_late = vote.late || leaf.arrivals > 1 || comes_late.value_or(false);
    }
    // The shards have kept their old value. Only the ranks that have not edited it still count it.
    if (leaf.edited() && vote.unedited) {
      add_gradient(leaf.late, -leaf.unedited);
    } else if (leaf.edited()) {
      leaf.gradient.accumulate = false;
    }
    if (vote.late) {
      late.push_back(&leaf);
    }
  }
  return late;
}

void BackwardPass::reduce_late(Leaves leaves) {
  std::vector<Gradient*> gradients;
  for (Leaf* leaf : leaves) {
    if (!leaf->planned) {
      if (leaf->kept.defined() && ShardedStorage::of(leaf->kept)->is_private()) {
        leaf->kept.reset();  // The backward has written to it.
      }
      leaf->gradient.awaited = false;
      prepare(*leaf);
    }
    if (leaf->late.defined()) {
      add_gradient(leaf->gradient.dense, std::exchange(leaf->late, {}));
    }
    leaf->gradient.adds_to_earlier = leaf->gradient.accumulate;
    leaf->gradient.then = {};
    gradients.push_back(&leaf->gradient);
  }
  Reducer(runtime_, gradients).finish();
}

void BackwardPass::wrap_gradients() const {
  std::vector<at::Tensor> wrappers;
  for (const Leaf& leaf : leaves_) {
    if (leaf.arrived && leaf.is_wrapped()) {
      wrappers.push_back(leaf.variable);
    }
  }
  if (!wrappers.empty()) {
    wrap_(wrappers);
  }
}

void BackwardPass::run_hooks() const {
  const compat::SubclassGuard for_wrappers;
  for (const Leaf& leaf : leaves_) {
    if (leaf.arrived) {
      run_accumulation_hook(leaf.variable);
    }
  }
}

}  // namespace lazyshard
