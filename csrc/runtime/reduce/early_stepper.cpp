#include "csrc/runtime/reduce/early_stepper.h"

#include "csrc/compat/subclass_guard.h"
#include "csrc/runtime/reduce/grad_votes.h"
#include "csrc/runtime/reduce/publishing.h"
#include "csrc/runtime/runtime.h"

namespace lazyshard {
namespace {

// Each early step costs a fence, and at most this share of the gradients waits for one. A table in
// rows always ends a group, since no bucket would hold the step until its rows have come.
constexpr int64_t kMostEarlySteps = 16;

}  // namespace

void EarlyStepper::plan(Leaves leaves) {
  int64_t total = 0;
  for (const Leaf* leaf : leaves) {
    total += leaf->steps_early ? leaf->shard->whole_bytes() : 0;
  }
  std::vector<Leaf*> waiting;
  int64_t bytes = 0;
  for (Leaf* leaf : leaves) {
    if (leaf->steps_early && leaf->shard->whole_bytes() > 0) {
      waiting.push_back(leaf);
      bytes += leaf->shard->whole_bytes();
      if (bytes >= total / kMostEarlySteps || leaf->gradient.in_rows) {
        leaf->gradient.then = [this, group = std::exchange(waiting, {})](Reducer& reducer) {
          step(reducer, group);
        };
        bytes = 0;
      }
    }
  }
}

void EarlyStepper::step(Reducer& reducer, Leaves leaves) {
  Runtime& runtime = context_.runtime();
  for (const Leaf* leaf : leaves) {
    const auto held = runtime.lock_to_write();
    runtime.casts.make_plain(*leaf->shard);
  }
  const auto step_those_complete = [&](const std::vector<bool>& flags) {
    const GradVotes votes(flags);
    std::vector<at::Tensor> parameters;
    for (size_t index = 0; index < leaves.size(); ++index) {
      const GradVotes::OfLeaf& vote = votes.leaves[index];
      if (vote.arrived && !vote.late && !vote.disturbed && !votes.any_failed) {
        Leaf& leaf = *leaves[index];
        runtime.watchdog.or_fail(kBackward, [&] { reducer.average_rows(leaf.gradient); });
        publish(context_, leaf);
        end_accumulating(runtime, leaves.subspan(index, 1));
        leaf.stepped = true;
        leaf.kept = leaf.found = leaf.gradient.out = at::Tensor();
        parameters.push_back(leaf.variable);
      }
    }
    const at::ThreadLocalStateGuard as_in_the_program(programs_state_);
    const compat::SubclassGuard for_wrappers;
    step_(parameters);
  };
  runtime.fences.pause("a step inside backward()",
                       GradVotes::cast(leaves, /*wants_norms=*/false, failed_),
                       step_those_complete);
}

}  // namespace lazyshard
