#pragma once

#include <ATen/ThreadLocalState.h>

#include <unordered_set>

#include "csrc/runtime/buckets.h"
#include "csrc/runtime/intake.h"

namespace lazyshard {

// One outermost backward(), as the program describes it.
struct Backward {
  using Set = std::unordered_set<const c10::TensorImpl*>;

  c10::ArrayRef<at::Tensor> roots;
  Set local{};    // Parameters under no_sync, whose gradients stay dense and this rank's own.
  Set stepped{};  // Parameters that `step` may update, and free the gradients of, along the way.
  std::function<void(const std::vector<at::Tensor>&)> step{};
};

// One outermost backward() on one team, between two fences.
//
// An Intake takes each dense gradient away from autograd. The ranks' graphs may differ: the first
// fence tells them which gradients any rank expects, and the second which came, and which came too
// late for their bucket.
class Round {
 public:
  // Collective.
  Round(std::shared_ptr<Team> team, const Backward& backward);
  ~Round();

  // Collective. Sets every `.grad`, unless the backward raised on some rank.
  void finish(bool completed);

  // Runs the users' post-accumulate hooks, which now see averaged gradients.
  void run_hooks() const;

 private:
  static constexpr std::string_view kBackward = "backward()";

  // What each rank says of each leaf when its gradient should be complete.
  enum Closing { kArrived, kLate, kDisturbed, kClosingFlags };

  struct Leaf {
    at::Tensor tensor;
    ShardPtr shard;
    std::unique_ptr<Intake> intake;
    Gradient gradient;
    at::Tensor kept;   // The sharded `.grad` that this round adds to.
    at::Tensor found;  // `.grad` as this round last saw it,
    uint32_t found_version = 0;
    bool taken = false;      // whether that is part of the average,
    bool disturbed = false;  // and whether the program has changed it since.
    bool written = false;    // No rank expected a gradient, and the backward has assigned one.
    at::Tensor late;
    int arrivals = 0;
    bool local = false;
    bool steps_early = false;
    bool planned = false;  // It has a place in the buckets.
    bool missing_somewhere = false;
    bool grads_differ = false;
    bool arrived = false;
    bool stepped = false;
  };

  void survey(const Backward& backward);
  void agree_on_leaves();
  std::vector<int32_t> arrival_order() const;
  [[noreturn]] void fail_over(const Leaf& leaf, bool odd, std::string_view before,
                              std::string_view after);
  void prepare(Leaf& leaf);
  static bool look_at_grad(Leaf& leaf);
  void take_plain_grad(Leaf& leaf);
  void plan_early_steps();
  void arrive(Leaf& leaf, const at::Tensor& grad);
  void step_early(const std::vector<Leaf*>& leaves);
  std::vector<bool> closing_flags(const std::vector<Leaf*>& leaves) const;
  void reduce_late(const std::vector<Leaf*>& leaves);
  Shard& publish(Leaf& leaf);
  static void restore_held_grad(Leaf& leaf);
  void publish_all(bool with_norms);

  std::shared_ptr<Team> team_;
  std::function<void(const std::vector<at::Tensor>&)> step_;
  std::mutex mutex_;                                     // Autograd has a thread for each device.
  std::unordered_map<c10::Device, StreamUses> streams_;  // On which gradients have arrived.
  std::vector<Leaf> leaves_;
  std::vector<Shard*> accumulating_;
  std::optional<Buckets> buckets_;
  std::optional<at::ThreadLocalState> programs_state_;
  bool failing_ = false;
};

}  // namespace lazyshard
