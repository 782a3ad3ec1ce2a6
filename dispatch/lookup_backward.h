#pragma once

#include "dispatch/call.h"

namespace lazyshard {

using LookupBackward = void (*)(const Call&);

// If `op` makes the dense gradient of a lookup's table, what runs in its place. That gives rows
// instead, where it may. See Note [Row gradients].
LookupBackward lookup_backward(std::string_view op);

// Before each lookup in a sharded table. Autograd's graph does not show how large bags are.
void note_bags(const Call& call);

}  // namespace lazyshard
