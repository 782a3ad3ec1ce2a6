#include "csrc/runtime/round.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/variable.h>

#include <numeric>
#include <unordered_set>

#include "csrc/device/no_dispatch_guard.h"
#include "csrc/runtime/pins.h"
#include "csrc/runtime/replicas.h"
#include "csrc/runtime/tensors.h"
#include "csrc/tensor/geometry.h"
#include "csrc/transport/agreement.h"
#include "csrc/transport/norms.h"

namespace lazyshard {
namespace {

namespace autograd = torch::autograd;

constexpr std::string_view kBackward = "backward()";

// What each rank says of each leaf at the two fences.
enum Opening { kAlive, kMissing, kExpected, kKeepsGrad, kLacksGrad, kOpeningFlags };
enum Closing { kArrived, kLate, kClosingFlags };

std::unordered_set<const autograd::Node*> reachable_nodes(c10::ArrayRef<at::Tensor> roots) {
  std::unordered_set<const autograd::Node*> seen;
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

at::Tensor flat_gradient(const at::Tensor& grad, const at::Tensor& parameter) {
  make_cast_plain(grad);
  if (ShardedStorage::of(grad) != nullptr) {
    return flatten_like(plain_copy(grad), parameter);
  }
  return flatten_like(grad.layout() == at::kStrided ? grad : grad.to_dense(), parameter);
}

// Under a dispatch mode, passes the gradient through the ops that AccumulateGrad would have run.
at::Tensor as_modes_expect(const at::Tensor& grad, const at::Tensor& parameter, bool has_grad) {
  at::Tensor result;
  if (has_grad) {
    const NoDispatchGuard hidden;
    result = at::empty_strided(parameter.sizes(), parameter.strides(), parameter.options()).zero_();
  }
  autograd::AccumulateGrad::accumulateGrad(
      parameter, result, grad, /*num_expected_refs=*/1,
      [&](at::Tensor&& update) { result = std::move(update); });
  return result;
}

void add_gradient(at::Tensor& sum, const at::Tensor& more) {
  sum = sum.defined() ? sum + more : more;
}

}  // namespace

class Round::Intake : public autograd::FunctionPreHook {
 public:
  Intake(Round& round, Leaf& leaf) : round_(round), leaf_(leaf) {}

  autograd::variable_list operator()(const autograd::variable_list& grads) override {
    if (grads[0].defined()) {
      round_.arrive(leaf_, grads[0]);
    }
    return {at::Tensor()};
  }

 private:
  Round& round_;
  Leaf& leaf_;
};

Round::Round(std::shared_ptr<Team> team, c10::ArrayRef<at::Tensor> roots) : team_(std::move(team)) {
  const NoDispatchGuard hidden;
  survey(roots);
  agree_on_leaves();
  std::vector<Gradient*> planned;
  for (Leaf& leaf : leaves_) {
    if (leaf.planned) {
      prepare(leaf);
      planned.push_back(&leaf.gradient);
    }
  }
  buckets_.emplace(team_->channel(), planned);
  for (Leaf& leaf : leaves_) {
    if (leaf.accumulator) {
      auto hook = std::make_unique<Intake>(*this, leaf);
      leaf.hook = hook.get();
      leaf.held_back = std::move(autograd::impl::post_acc_grad_hooks(leaf.tensor));
      leaf.accumulator->add_pre_hook(std::move(hook));
    }
  }
}

Round::~Round() {
  remove_hooks();
  team_->ledger().end_write(accumulating_);
}

void Round::remove_hooks() {
  for (Leaf& leaf : leaves_) {
    if (const auto accumulator = std::exchange(leaf.accumulator, {})) {
      std::erase_if(accumulator->pre_hooks(),
                    [&](const auto& hook) { return hook.get() == leaf.hook; });
      if (leaf.held_back) {
        autograd::impl::set_post_acc_grad_hooks(leaf.tensor, std::move(leaf.held_back));
      }
    }
  }
}

void Round::survey(c10::ArrayRef<at::Tensor> roots) {
  const auto graph = reachable_nodes(roots);
  for (const Parameters::Entry& entry : team_->parameters().entries()) {
    Leaf& leaf = leaves_.emplace_back();
    const at::Tensor tensor(entry.lock());
    if (!is_whole_view(tensor) || &Team::of(*ShardedStorage::of(tensor)) != team_.get()) {
      continue;
    }
    leaf.tensor = tensor;
    leaf.shard = ShardedStorage::of(tensor)->shared_shard();
    leaf.gradient.parameter = leaf.shard.get();
    leaf.gradient.collectives =
        leaf.shard->unit != nullptr ? leaf.shard->unit->collectives : nullptr;
    if (!tensor.requires_grad() || !tensor.is_leaf()) {
      continue;
    }
    // A parameter that was read but is in no graph may be in a reentrant checkpoint.
    const auto existing = autograd::impl::try_get_grad_accumulator(tensor);
    leaf.gradient.awaited = existing ? graph.contains(existing.get()) : leaf.shard->used;
    leaf.accumulator = autograd::impl::grad_accumulator(tensor);
    const at::Tensor& grad = tensor.grad();
    if (is_whole_view(grad) && same_geometry(grad, tensor) && grad.dtype() == tensor.dtype() &&
        &Team::of(*ShardedStorage::of(grad)) == team_.get()) {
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
                 {alive, !alive, leaf.gradient.awaited, leaf.kept.defined(), !leaf.kept.defined()});
  }
  std::vector<int32_t> order = arrival_order();
  flags.push_back(team_->rank() == 0 && !std::ranges::is_sorted(order));
  flags = team_->fence(kBackward, Phase::kBackward, std::move(flags));

  if (flags.back()) {  // Buckets follow rank 0's order.
    broadcast(team_->channel(), {reinterpret_cast<std::byte*>(order.data()), std::ssize(order) * 4},
              "for the order of gradients");
  } else {
    std::ranges::sort(order);
  }
  std::erase_if(order, [&](int32_t index) { return !flags[index * kOpeningFlags + kAlive]; });
  if (flags.back() || order.size() < leaves_.size()) {
    team_->parameters().rearrange(order);
  }
  std::vector<Leaf> ordered;
  for (const int32_t index : order) {
    Leaf& leaf = ordered.emplace_back(std::move(leaves_[index]));
    const auto any = [&](Opening flag) -> bool { return flags[index * kOpeningFlags + flag]; };
    leaf.planned = any(kExpected) && !any(kMissing);
    leaf.missing_somewhere = any(kMissing);
    leaf.grads_differ = any(kKeepsGrad) && any(kLacksGrad);
  }
  leaves_ = std::move(ordered);
}

// Decides where a leaf's average goes. Every rank comes here for the same leaves.
void Round::prepare(Leaf& leaf) {
  Channel& channel = team_->channel();
  if (leaf.missing_somewhere || leaf.grads_differ) {
    const bool odd = leaf.missing_somewhere ? !leaf.tensor.defined() : !leaf.kept.defined();
    const std::string who = first_text(channel, odd ? std::to_string(channel.rank()) : "");
    const std::string name = first_text(channel, leaf.shard ? leaf.shard->name : "");
    channel.fail(
        leaf.missing_somewhere
            ? c10::str(name, " has a gradient, but rank ", who,
                       " has dropped or unsharded it. Keep the model on every rank.")
            : c10::str(name, " is frozen or has had its gradient cleared on rank ", who,
                       ", but not on every rank. Call zero_grad and requires_grad_ alike on all."));
  }
  Gradient& gradient = leaf.gradient;
  if (gradient.collectives == nullptr) {
    gradient.collectives = &team_->collectives(leaf.shard->device);
  }
  if (leaf.kept.defined()) {
    Shard* shard = &ShardedStorage::of(leaf.kept)->shard();
    team_->begin_write_in_place({&shard, 1}, kBackward);
    accumulating_.push_back(shard);
    gradient.out = shard->now.data;
    gradient.accumulate = true;
  } else if (leaf.tensor.grad().defined()) {  // As under DDP, a plain one is averaged with the new.
    add_gradient(gradient.dense, flat_gradient(leaf.tensor.grad(), leaf.tensor));
  }
}

void Round::arrive(Leaf& leaf, const at::Tensor& grad) {
  TORCH_CHECK(!(c10::GradMode::is_enabled() && grad.requires_grad()), "lazyshard: on rank ",
              team_->rank(), ", backward(create_graph=True) reached ", leaf.shard->name,
              ", whose averaged gradient cannot carry a graph. Use torch.autograd.grad, or pass "
              "inputs= to backward.");
  TORCH_CHECK(!grad.key_set().has(c10::DispatchKey::Python), "lazyshard: on rank ", team_->rank(),
              ", the gradient of ", leaf.shard->name,
              " is a tensor subclass, which cannot be averaged. Use torch.autograd.grad.");
  const at::Tensor seen =
      c10::impl::dispatch_mode_enabled()
          ? as_modes_expect(grad, leaf.tensor, leaf.arrived || leaf.tensor.grad().defined())
          : grad;
  const NoDispatchGuard hidden;
  const at::Tensor flat = flat_gradient(seen, leaf.tensor);
  const std::lock_guard lock(mutex_);
  add_gradient(leaf.planned && !leaf.gradient.started ? leaf.gradient.dense : leaf.late, flat);
  leaf.arrived = true;
  leaf.gradient.awaited = false;
  buckets_->start_ready();
}

void Round::finish(bool completed) {
  const NoDispatchGuard hidden;
  remove_hooks();
  buckets_->finish();
  std::vector<bool> flags;
  for (Leaf& leaf : leaves_) {
    flags.insert(flags.end(), {leaf.arrived, leaf.late.defined()});
    if (leaf.shard) {
      leaf.shard->used = leaf.shard->read_in_full = false;
    }
  }
  flags.insert(flags.end(), {!team_->wants_gradient_norms(), !completed});
  flags = team_->fence("the end of backward()", Phase::kForward, std::move(flags));
  const bool failed = flags.back();
  const bool with_norms = !flags[flags.size() - 2];

  std::vector<Leaf*> late;
  for (size_t index = 0; index < leaves_.size(); ++index) {
    leaves_[index].arrived = !failed && flags[index * kClosingFlags + kArrived];
    if (!failed && flags[index * kClosingFlags + kLate]) {
      late.push_back(&leaves_[index]);
    }
  }
  reduce_late(late);
  team_->end_write(std::exchange(accumulating_, {}));
  if (failed) {
    const std::string who =
        first_text(team_->channel(), completed ? "" : std::to_string(team_->rank()));
    TORCH_CHECK_WITH(DistError, !completed, "lazyshard: backward() raised an error on rank ", who,
                     ", so the gradients are incomplete. To go on, catch the error on every rank "
                     "and call zero_grad.");
    return;
  }
  publish(with_norms);
  average_replicas(*team_);
}

void Round::reduce_late(const std::vector<Leaf*>& leaves) {
  std::vector<Gradient*> gradients;
  for (Leaf* leaf : leaves) {
    if (!leaf->planned) {
      prepare(*leaf);
    }
    if (leaf->late.defined()) {
      add_gradient(leaf->gradient.dense, std::exchange(leaf->late, {}));
    }
    gradients.push_back(&leaf->gradient);
  }
  Buckets(team_->channel(), gradients).finish();
}

void Round::publish(bool with_norms) {
  std::vector<Shard*> shards;
  for (Leaf& leaf : leaves_) {
    if (!leaf.arrived) {
      continue;
    }
    if (!leaf.kept.defined()) {
      const Shard& parameter = *leaf.shard;
      const at::Tensor& out = leaf.gradient.out;
      auto shard = std::make_shared<Shard>(
          "the gradient of " + parameter.name, parameter.layout,
          out.defined() ? out : at::empty({0}, leaf.tensor.options()), parameter.counters);
      leaf.tensor.mutable_grad() =
          team_->create(std::move(shard), leaf.tensor.sizes(), leaf.tensor.strides(), kBackward);
    }
    shards.push_back(&ShardedStorage::of(leaf.tensor.grad())->shard());
    shards.back()->is_gradient = true;
  }
  // Once every rank has asked for gradient norms, as clipping does, one collective here answers
  // them in advance, in place of a request from each rank to each.
  if (with_norms && !shards.empty()) {
    const std::vector<double> norms = all_reduce_norms(team_->channel(), shards, 2);
    for (size_t index = 0; index < shards.size(); ++index) {
      shards[index]->norm = norms[index];
    }
  }
}

void Round::run_hooks() const {
  const c10::AutoGradMode as_in_backward(false);
  for (const Leaf& leaf : leaves_) {
    auto* hook = leaf.arrived ? autograd::impl::post_acc_grad_hooks(leaf.tensor).get() : nullptr;
    if (hook != nullptr && dynamic_cast<StrayBackwardCheck*>(hook) == nullptr) {
      (*hook)(leaf.tensor);
    }
  }
}

}  // namespace lazyshard
