#pragma once

#include "csrc/transport/peer/arena.h"
#include "csrc/transport/signals.h"

namespace lazyshard {

// Collective. Has every rank write a pattern to its own run of `arena`, post, await and read all
// the others'. A host can report peer access that does not work, as under PCIe's access control.
// Returns what went wrong; the same on every rank.
std::string probe(Channel& channel, PeerDriver& driver, c10::Device device, Arena& arena,
                  Signals& signals);

constexpr int64_t kProbeBytes = 4096;

}  // namespace lazyshard
