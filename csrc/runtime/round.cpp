#include "csrc/runtime/round.h"

#include <ATen/ops/empty_strided.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include "csrc/device/no_dispatch_guard.h"
#include "csrc/runtime/pins.h"
#include "csrc/runtime/replicas.h"
#include "csrc/runtime/tensors.h"
#include "csrc/tensor/geometry.h"
#include "csrc/transport/norms.h"

namespace lazyshard {
namespace {

at::Tensor flat_gradient(const at::Tensor& grad, const at::Tensor& parameter) {
  make_cast_plain(grad);
  at::Tensor plain = ShardedStorage::of(grad) != nullptr ? plain_copy(grad) : grad;
  plain = plain.layout() == at::kStrided ? plain : plain.to_dense();
  return to_shard_order(flatten_like(plain.to(parameter.device()), parameter),
                        ShardedStorage::of(parameter)->shard().layout);
}

bool is_writable(const at::Tensor& grad) {
  return grad.defined() && is_ordinary(grad) && !grad.requires_grad() && !grad.is_inference() &&
         grad.is_non_overlapping_and_dense();
}

// Under a dispatch mode, passes the gradient through the ops that AccumulateGrad would have run.
at::Tensor as_modes_expect(const at::Tensor& grad, const at::Tensor& parameter, bool has_grad) {
  at::Tensor result;
  if (has_grad) {
    const NoDispatchGuard hidden;
    result = at::empty_strided(parameter.sizes(), parameter.strides(),
                               grad.options().layout(at::kStrided))
                 .zero_();
  }
  torch::autograd::AccumulateGrad::accumulateGrad(
      parameter, result, grad, /*num_expected_refs=*/1,
      [&](at::Tensor&& update) { result = std::move(update); });
  return result;
}

}  // namespace

Round::Round(std::shared_ptr<Team> team, const Backward& backward)
    : team_(std::move(team)), step_(backward.step) {
  if (!backward.stepped.empty()) {
    programs_state_.emplace();
  }
  const NoDispatchGuard hidden;
  survey(backward);
  agree_on_leaves();
  team_->channel().or_fail(kBackward, [&] {
    std::vector<Gradient*> planned;
    for (Leaf& leaf : leaves_) {
      if (leaf.local) {
        leaf.shard->unsynced = true;
        unshard_gradient(leaf.tensor);
      } else if (leaf.planned) {
        prepare(leaf);
        planned.push_back(&leaf.gradient);
      }
    }
    plan_early_steps();
    buckets_.emplace(*team_, planned);
  });
  for (Leaf& leaf : leaves_) {
    if (leaf.shard && !leaf.local && leaf.tensor.requires_grad() && leaf.tensor.is_leaf()) {
      leaf.intake = std::make_unique<Intake>(
          leaf.tensor, [this, &leaf](const at::Tensor& grad) { arrive(leaf, grad); });
    }
  }
}

Round::~Round() { team_->ledger().end_write(accumulating_); }

// Collective. Names the leaf, and the first rank on which it is `odd`.
void Round::fail_over(const Leaf& leaf, bool odd, std::string_view before, std::string_view after) {
  const std::string who = team_->mesh().first_text(odd ? std::to_string(team_->job_rank()) : "");
  const std::string name = team_->mesh().first_text(leaf.shard ? leaf.shard->name : "");
  team_->channel().fail(c10::str(name, before, who, after), Fault::kDisagreement);
}

// Decides where a leaf's average goes. Every rank comes here for the same leaves.
void Round::prepare(Leaf& leaf) {
  if (leaf.missing_somewhere) {
    fail_over(leaf, !leaf.tensor.defined(), " has a gradient, but rank ",
              " has dropped or unsharded it. Keep the model on every rank.");
  }
  if (leaf.grads_differ) {
    fail_over(leaf, !leaf.kept.defined(), " is frozen or has had its gradient cleared on rank ",
              ", but not on every rank. Call zero_grad and requires_grad_ alike on all.");
  }
  Gradient& gradient = leaf.gradient;
  if (gradient.collectives == nullptr) {
    gradient.collectives = &team_->transports().collectives(leaf.shard->device);
  }
  if (leaf.kept.defined()) {
    Shard* shard = &ShardedStorage::of(leaf.kept)->shard();
    team_->begin_write_in_place({&shard, 1}, kBackward);
    accumulating_.push_back(shard);
    gradient.out = shard->now.data;
    gradient.accumulate = gradient.adds_to_earlier = leaf.taken = true;
  } else if (!gradient.awaited) {
    take_plain_grad(leaf);
  }
}

// Returns whether the program has assigned or written `.grad` since the last look.
bool Round::look_at_grad(Leaf& leaf) {
  const at::Tensor& grad = leaf.tensor.grad();
  const uint32_t version = grad.defined() && !grad.is_inference() ? grad._version() : 0;
  const bool changed = !grad.is_same(leaf.found) || version != leaf.found_version;
  leaf.found = grad;
  leaf.found_version = version;
  return changed;
}

// As under DDP, what `.grad` holds when the new gradient comes is averaged with it. A layer's
// backward may have put its own there.
void Round::take_plain_grad(Leaf& leaf) {
  const bool changed = look_at_grad(leaf);
  leaf.disturbed = leaf.disturbed || (changed && leaf.taken);
  if (!leaf.taken && leaf.found.defined()) {
    TORCH_CHECK(
        !leaf.found.key_set().has(c10::DispatchKey::Python), "lazyshard: on rank ",
        team_->job_rank(), ", the .grad of ", leaf.shard->name,
        " is a tensor subclass, which cannot be averaged. Set it to None before backward().");
    streams_[leaf.shard->device].overtake(leaf.shard->device);
    add_gradient(leaf.gradient.started ? leaf.late : leaf.gradient.dense,
                 flat_gradient(leaf.found, leaf.tensor));
    leaf.taken = true;
    leaf.arrived = leaf.arrived || changed || leaf.gradient.awaited;
  }
}

void Round::arrive(Leaf& leaf, const at::Tensor& grad) {
  TORCH_CHECK(!(c10::GradMode::is_enabled() && grad.requires_grad()), "lazyshard: on rank ",
              team_->job_rank(), ", backward(create_graph=True) reached ", leaf.shard->name,
              ", whose averaged gradient cannot carry a graph. Use torch.autograd.grad, or pass "
              "inputs= to backward.");
  TORCH_CHECK(!grad.key_set().has(c10::DispatchKey::Python), "lazyshard: on rank ",
              team_->job_rank(), ", the gradient of ", leaf.shard->name,
              " is a tensor subclass, which cannot be averaged. Use torch.autograd.grad.");
  TORCH_CHECK(leaf.tensor.grad_dtype() || grad.element_size() <= size_of(leaf.gradient.dtype),
              "lazyshard: on rank ", team_->job_rank(), ", the gradient of ", leaf.shard->name,
              " is ", grad.scalar_type(),
              " and its grad_dtype is None. Set grad_dtype to that dtype.");
  const at::Tensor seen =
      c10::impl::dispatch_mode_enabled()
          ? as_modes_expect(grad, leaf.tensor, leaf.arrived || leaf.tensor.grad().defined())
          : grad;
  const NoDispatchGuard hidden;
  const at::Tensor flat = flat_gradient(seen, leaf.tensor);
  const std::lock_guard lock(mutex_);
  streams_[leaf.shard->device].overtake(leaf.shard->device);  // A bucket starts from any of them.
  if (leaf.planned) {
    take_plain_grad(leaf);
  }
  add_gradient(leaf.planned && !leaf.gradient.started ? leaf.gradient.dense : leaf.late, flat);
  leaf.arrived = true;
  ++leaf.arrivals;
  leaf.gradient.awaited = false;
  buckets_->start_ready();
}

std::vector<bool> Round::closing_flags(const std::vector<Leaf*>& leaves) const {
  std::vector<bool> flags;
  for (const Leaf* leaf : leaves) {
    flags.insert(flags.end(),
                 {leaf->arrived, leaf->late.defined() || leaf->written, leaf->disturbed});
  }
  flags.insert(flags.end(), {!team_->wants_gradient_norms(), failing_});
  return flags;
}

void Round::finish(bool completed) {
  const NoDispatchGuard hidden;
  failing_ = !completed;
  if (failing_) {
    buckets_->give_up();
  }
  std::vector<Leaf*> leaves;
  for (Leaf& leaf : leaves_) {
    leaves.push_back(&leaf);
    leaf.intake.reset();
    if (failing_) {
      leaf.gradient.dense = leaf.late = at::Tensor();
    }
    if (leaf.shard) {
      leaf.shard->used = leaf.shard->read_in_full = false;
    }
  }
  team_->channel().or_fail(kBackward, [&] {
    for (Leaf& leaf : leaves_) {
      if (failing_ || !leaf.shard || leaf.local || leaf.stepped || !leaf.tensor.is_leaf()) {
        continue;
      }
      if (leaf.planned) {
        take_plain_grad(leaf);
      } else if (look_at_grad(leaf) && !leaf.found.is_same(leaf.kept)) {
        leaf.disturbed = leaf.kept.defined();
        leaf.written = leaf.found.defined() && leaf.tensor.requires_grad();
        leaf.arrived = leaf.arrived || leaf.written;
      }
    }
    for (auto& [device, streams] : streams_) {
      streams.overtake(device);
    }
    buckets_->finish();
  });
  const std::vector<bool> flags =
      team_->fence("the end of backward()", Phase::kForward, closing_flags(leaves));
  if (flags.back()) {
    team_->end_write(std::exchange(accumulating_, {}));
    for (Leaf& leaf : leaves_) {
      leaf.arrived = false;
    }
    const std::string who =
        team_->mesh().first_text(completed ? "" : std::to_string(team_->job_rank()));
    TORCH_CHECK_WITH(DistError, !completed, "lazyshard: backward() raised an error on rank ", who,
                     ", so the gradients are incomplete. To go on, catch the error on every rank "
                     "and call zero_grad.");
    return;
  }

  std::vector<Leaf*> late;
  for (size_t index = 0; index < leaves_.size(); ++index) {
    Leaf& leaf = leaves_[index];
    const bool is_late = flags[index * kClosingFlags + kLate];
    if (is_late && leaf.stepped) {
      fail_over(leaf, leaf.late.defined(), " was stepped inside backward(), and then on rank ",
                " more of its gradient came from a nested backward. Checkpoint with "
                "use_reentrant=False, or step after backward().");
    }
    if (flags[index * kClosingFlags + kDisturbed] && flags[index * kClosingFlags + kArrived]) {
      fail_over(leaf, leaf.disturbed, " had its .grad replaced or written on rank ",
                " while backward() was averaging it. Return that term from the backward, or edit "
                ".grad afterwards.");
    }
    leaf.arrived = flags[index * kClosingFlags + kArrived] && !leaf.stepped;
    if (leaf.shard && flags[index * kClosingFlags + kArrived]) {
      leaf.shard->comes_late =
          is_late || leaf.arrivals > 1 || leaf.shard->comes_late.value_or(false);
    }
    if (is_late) {
      late.push_back(&leaf);
    }
  }
  team_->channel().or_fail(kBackward, [&] {
    reduce_late(late);
    team_->end_write(std::exchange(accumulating_, {}));
    publish_all(/*with_norms=*/!flags[flags.size() - 2]);
    average_replicas(*team_);
  });
}

void Round::reduce_late(const std::vector<Leaf*>& leaves) {
  std::vector<Gradient*> gradients;
  for (Leaf* leaf : leaves) {
    if (!leaf->planned) {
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
  Buckets(*team_, gradients).finish();
}

// Sets `.grad`, and returns its shard.
Shard& Round::publish(Leaf& leaf) {
  Shard& parameter = *leaf.shard;
  if (!leaf.kept.defined()) {
    at::Tensor out = leaf.gradient.out;
    if (!out.defined()) {
      out = allocate_elements(0, leaf.gradient.dtype, parameter.device, parameter.offloaded);
    }
    auto shard = std::make_shared<Shard>("the gradient of " + parameter.name, parameter.layout,
                                         std::move(out), parameter.device, parameter.counters);
    const at::Tensor average =
        team_->create(std::move(shard), leaf.tensor.sizes(), leaf.tensor.strides(), kBackward);
    // The program may hold what was there. What it put there itself stays whole, after the round.
    const bool keeps_identity = is_writable(leaf.found) && !parameter.grad_is_aliased &&
                                (parameter.unsynced || leaf.steps_early);
    if (keeps_identity) {
      rebind(leaf.found, average);
    }
    leaf.tensor.mutable_grad() = keeps_identity ? leaf.found : average;
  }
  parameter.unsynced = false;
  Shard& gradient = ShardedStorage::of(leaf.tensor.grad())->shard();
  gradient.is_gradient = true;
  return gradient;
}

void Round::publish_all(bool with_norms) {
  std::vector<Shard*> shards;
  for (Leaf& leaf : leaves_) {
    if (leaf.arrived) {
      shards.push_back(&publish(leaf));
    } else if (leaf.shard && !leaf.local) {
      leaf.shard->unsynced = false;
    }
  }
  // Once every rank has asked for gradient norms, as clipping does, one collective here answers
  // them in advance, in place of a request from each rank to each.
  if (with_norms && !shards.empty()) {
    const std::vector<double> norms = all_reduce_norms(team_->channel(), shards, 2);
    for (size_t index = 0; index < shards.size(); ++index) {
      shards[index]->norm = norms[index];
    }
  }
  std::ranges::for_each(leaves_, restore_held_grad);
}

// A plain `.grad` that the program still holds, or that is a view of its buffer, gets the average.
void Round::restore_held_grad(Leaf& leaf) {
  if (!leaf.arrived || !is_writable(leaf.found) || source_of(leaf.found) != nullptr) {
    return;
  }
  at::Tensor held = std::exchange(leaf.found, {});
  if (!leaf.shard->grad_is_aliased) {
    const Parameters::Entry weak(held.getIntrusivePtr());
    held.reset();
    held = at::Tensor(weak.lock());
  }
  if (held.defined()) {
    leaf.tensor.mutable_grad() = held.copy_(plain_copy(leaf.tensor.grad()));
  }
}

void Round::run_hooks() const {
  for (const Leaf& leaf : leaves_) {
    if (leaf.arrived) {
      run_accumulation_hook(leaf.tensor);
    }
  }
}

}  // namespace lazyshard
