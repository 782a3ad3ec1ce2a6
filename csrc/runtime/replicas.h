#pragma once

#include "csrc/runtime/team.h"

namespace lazyshard {

// Collective. Averages the gradients, dense or sparse, of the parameters that stay whole. One that
// is missing counts as zero, and stays missing if it is on every rank.
void average_replicas(Team& team);

}  // namespace lazyshard
