#pragma once

#include "csrc/control/channel.h"
#include "csrc/transport/replica_averager.h"
#include "csrc/transport/transport.h"

namespace lazyshard {

// Collective. Runs each kind of transfer on `device` at sizes up to the demand's. NCCL picks its
// algorithm by the size, and connects when one is first used, which blocks the host and allocates.
// CUDA likewise loads a kernel at its first launch. `averager` is null without replicas.
//
// `warm_bytes` is the size that needs it no more, and grows.
void warm_up(Channel& row, c10::Device device, Transport& transport, ReplicaAverager* averager,
             const Transport::Demand& demand, int64_t& warm_bytes);

}  // namespace lazyshard
