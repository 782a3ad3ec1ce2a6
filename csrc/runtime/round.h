#pragma once

#include <torch/csrc/autograd/function.h>

#include "csrc/runtime/buckets.h"
#include "csrc/runtime/team.h"

namespace lazyshard {

// One outermost backward() on one team, between two fences.
//
// A hook in front of each AccumulateGrad takes the dense gradient away, so autograd accumulates
// nothing. The ranks' graphs may differ: the first fence tells them which gradients any rank
// expects, and the second which came, and which came too late for their bucket.
class Round {
 public:
  // Collective. `roots` are where the backward will start.
  Round(std::shared_ptr<Team> team, c10::ArrayRef<at::Tensor> roots);
  ~Round();

  // Collective. Sets every `.grad`, unless the backward raised on some rank.
  void finish(bool completed);

  // Runs the users' post-accumulate hooks, which now see averaged gradients.
  void run_hooks() const;

 private:
  struct Leaf {
    at::Tensor tensor;
    ShardPtr shard;
    c10::intrusive_ptr<torch::autograd::Node> accumulator;
    const torch::autograd::FunctionPreHook* hook = nullptr;
    std::unique_ptr<torch::autograd::PostAccumulateGradHook>
        held_back;  // Until there is a `.grad`.
    Gradient gradient;
    at::Tensor kept;  // The sharded `.grad` that this round adds to.
    at::Tensor late;
    bool planned = false;  // It has a place in the buckets.
    bool missing_somewhere = false;
    bool grads_differ = false;
    bool arrived = false;
  };
  class Intake;

  void survey(c10::ArrayRef<at::Tensor> roots);
  void agree_on_leaves();
  std::vector<int32_t> arrival_order() const;
  void prepare(Leaf& leaf);
  void arrive(Leaf& leaf, const at::Tensor& grad);
  void reduce_late(const std::vector<Leaf*>& leaves);
  void publish(bool with_norms);
  void remove_hooks();

  std::shared_ptr<Team> team_;
  std::mutex mutex_;  // Autograd has a thread for each device.
  std::vector<Leaf> leaves_;
  std::vector<Shard*> accumulating_;
  std::optional<Buckets> buckets_;
};

}  // namespace lazyshard
