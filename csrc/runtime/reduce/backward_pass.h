#pragma once

#include "csrc/runtime/reduce/early_stepper.h"
#include "csrc/runtime/reduce/grad_votes.h"

namespace lazyshard {

// One outermost backward() on one context, between two fences. A GradHook takes each dense gradient
// away from autograd, the Reducer averages it, and finish() puts the result in `.grad`.
class BackwardPass {
 public:
  // Collective.
  BackwardPass(std::shared_ptr<ShardingContext> context, const Backward& backward);
  ~BackwardPass();

  // Collective. Sets every `.grad`, unless the backward raised on some rank.
  void finish(bool completed);

  // Hands the averages of carriers to their wrappers.
  void wrap_gradients() const;
  // Runs the users' post-accumulate hooks, which now see averaged gradients.
  void run_hooks() const;

 private:
  void prepare(Leaf& leaf);
  void take_plain_grad(Leaf& leaf);
  void arrive(Leaf& leaf, const at::Tensor& grad);
  void accept(Leaf& leaf, at::Tensor flat, const RowSum& rows);
  void take_remaining_grads();
  void give_up();
  void abandon(bool completed);
  std::vector<Leaf*> apply_votes(const GradVotes& votes);
  void reduce_late(Leaves leaves);

  const std::shared_ptr<ShardingContext> context_;
  Runtime& runtime_;
  const Backward::Set local_;
  const Backward::Unwrap unwrap_;
  const Backward::Visit wrap_;
  std::optional<EarlyStepper> stepper_;
  std::mutex mutex_;                                     // Autograd has a thread for each device.
  std::unordered_map<c10::Device, StreamUses> streams_;  // On which gradients have arrived.
  std::vector<Leaf> leaves_;
  std::vector<Leaf*> all_;  // The same.
  std::optional<Reducer> reducer_;
};

}  // namespace lazyshard
