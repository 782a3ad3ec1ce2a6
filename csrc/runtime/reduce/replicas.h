#pragma once

#include "csrc/runtime/scopes.h"

namespace lazyshard {

struct Runtime;

// Collective. Averages the gradients, dense or sparse, of the parameters that stay whole. One that
// is missing counts as zero, and stays missing if it is on every rank. The `local` ones are left
// alone.
void average_replicas(Runtime& runtime, const Backward::Set& local);

}  // namespace lazyshard
