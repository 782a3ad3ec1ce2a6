#pragma once

#include "csrc/runtime/manifest.h"

namespace lazyshard {

// Collective, between fences. Shards the manifest's parameters in place, as the units of `model`.
// Returns why shared memory was not used, if it was worth a try.
std::string build_model(Team& team, const Manifest& manifest, Model& model);

}  // namespace lazyshard
