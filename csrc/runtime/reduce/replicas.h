#pragma once

namespace lazyshard {

struct Runtime;

// Collective. Averages the gradients, dense or sparse, of the parameters that stay whole. One that
// is missing counts as zero, and stays missing if it is on every rank.
void average_replicas(Runtime& runtime);

}  // namespace lazyshard
