#pragma once

#include "csrc/transport/signals.h"

namespace lazyshard {

// Collective. Every rank writes a pattern to an arena, posts, awaits, and reads all the others'. A
// host can report peer access that does not work, as under PCIe's access control. Returns what went
// wrong; the same on every rank.
std::string probe(Channel& channel, PeerDriver& driver, c10::Device device, Signals& signals);

}  // namespace lazyshard
