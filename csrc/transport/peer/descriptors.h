#pragma once

#include "csrc/control/channel.h"
#include "csrc/process/fork.h"

namespace lazyshard {

// Collective, on one host. Gives every peer a copy of `mine`, if there is one, and returns theirs
// by rank. On any rank's failure, `error` says why on all.
//
// They go over Unix sockets that have no file and last only for the call. Each side checks the
// other's process id against the one that it has heard over the channel.
std::vector<Descriptor> exchange_descriptors(Channel& channel, const Descriptor& mine,
                                             std::string& error);

}  // namespace lazyshard
