#pragma once

#include "dispatch/call.h"

// See Note [Lazy casts].

namespace lazyshard {

// Ends the call with a lazy result if it is autocast's kind of cast of a parameter.
bool try_cast_lazily(const Call& call);

// Gives the lazy casts among the operands their data, for as long as the result lives. Those that
// the op writes become plain for good, and all do if the op `may_keep` them.
std::vector<Pin> resolve_casts(const Call& call, bool may_keep);

}  // namespace lazyshard
