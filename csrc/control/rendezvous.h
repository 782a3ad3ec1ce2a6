#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "csrc/process/fork.h"

// Note [Who may connect]
// Each rank listens where gloo would: on GLOO_SOCKET_IFNAME, or else on the host name's address.
// For the ranks of its own host it also listens on a Unix socket, which spares them the TCP stack.
// It puts both addresses and a random token in the job's store. A connection counts only if it
// opens with the token and a rank that is still missing. Anything else is closed unanswered, and
// both stop listening as soon as every rank is there. So a peer is whoever can read the job's
// store.

namespace lazyshard {

// Collective. A connection to each other rank, by rank. `global_ranks` has one entry for each.
std::vector<Descriptor> connect_ranks(c10d::Store& store, int rank,
                                      const std::vector<int>& global_ranks,
                                      std::chrono::milliseconds timeout);

// Whether it is a Unix socket.
bool stays_on_host(const Descriptor& socket);

}  // namespace lazyshard
