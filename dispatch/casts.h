#pragma once

#include "dispatch/call.h"

// See Note [Lazy casts].

namespace lazyshard {

// Gives the lazy casts among the operands their data, for as long as the result lives. Those that
// the op writes become plain for good, and all do if the op `may_keep` them.
std::vector<Pin> resolve_casts(const Call& call, bool may_keep);

}  // namespace lazyshard
