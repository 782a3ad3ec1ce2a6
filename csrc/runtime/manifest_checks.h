#pragma once

#include "csrc/runtime/manifest.h"

namespace lazyshard {

// Collective. Raises the same error on every rank if any has a `problem`, or `lines` that differ
// from the first rank's. A line is a name and its facts, with tabs between.
void check_alike(Team& team, const std::string& problem, const std::vector<std::string>& lines);

// Collective. Raises the same error on every rank if any rank's manifest cannot be sharded or
// differs from rank 0's. It changes nothing.
void check_manifest(Team& team, const Manifest& manifest);

}  // namespace lazyshard
