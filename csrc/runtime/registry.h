#pragma once

#include "csrc/control/fault.h"
#include "csrc/control/groups.h"
#include "csrc/runtime/context.h"

// The process's contexts. Each serves its peers until the exit handshake, even after
// destroy_process_group().

namespace lazyshard {

// Collective the first time, and again after that context has failed.
std::shared_ptr<ShardingContext> context_for(const Groups& groups, c10::Device device);

// The contexts with no fault worse than `tolerated`, oldest first. Every rank visits them in that
// order.
std::vector<std::shared_ptr<ShardingContext>> working_contexts(Fault tolerated = Fault::kNone);

// Call before a barrier on those. Throws a broken rule that this rank has not yet been told of.
void check_for_broken_rules();

// The exit handshake. It runs by itself when the process calls exit(). False if the job must
// end in failure.
bool leave_contexts(bool failing);

}  // namespace lazyshard
