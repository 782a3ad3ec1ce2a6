// The part of a round that steps parameters while the backward goes on.

#include "csrc/runtime/round.h"

namespace lazyshard {
namespace {

// Each early step costs a fence, and at most this share of the gradients waits for one.
constexpr int64_t kMostEarlySteps = 16;

}  // namespace

void Round::plan_early_steps() {
  int64_t total = 0;
  for (const Leaf& leaf : leaves_) {
    total += leaf.steps_early ? leaf.shard->whole_bytes() : 0;
  }
  std::vector<Leaf*> waiting;
  int64_t bytes = 0;
  for (Leaf& leaf : leaves_) {
    if (leaf.steps_early && leaf.shard->whole_bytes() > 0) {
      waiting.push_back(&leaf);
      bytes += leaf.shard->whole_bytes();
      if (bytes >= total / kMostEarlySteps) {
        leaf.gradient.then = [this, leaves = std::exchange(waiting, {})] { step_early(leaves); };
        bytes = 0;
      }
    }
  }
}

void Round::step_early(const std::vector<Leaf*>& leaves) {
  for (const Leaf* leaf : leaves) {
    team_->make_casts_plain(*leaf->shard);
  }
  team_->pause("a step inside backward()", closing_flags(leaves), [&](const auto& flags) {
    std::vector<at::Tensor> parameters;
    for (size_t index = 0; !flags.back() && index < leaves.size(); ++index) {
      Leaf& leaf = *leaves[index];
      if (flags[index * kClosingFlags + kArrived] && !flags[index * kClosingFlags + kLate] &&
          !flags[index * kClosingFlags + kDisturbed]) {
        Shard* shard = &publish(leaf);
        if (std::erase(accumulating_, shard) > 0) {
          team_->end_write({&shard, 1});
        }
        leaf.stepped = true;
        leaf.kept = leaf.found = leaf.gradient.out = at::Tensor();
        parameters.push_back(leaf.tensor);
      }
    }
    const at::ThreadLocalStateGuard as_in_the_program(*programs_state_);
    step_(parameters);
  });
}

}  // namespace lazyshard
