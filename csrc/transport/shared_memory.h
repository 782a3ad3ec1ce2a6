#pragma once

#include "csrc/control/channel.h"

namespace lazyshard {

// Memory that every rank maps, twice: once to write its own parts, and once read-only, so that a
// stray write through a gathered tensor cannot change what its peers see.
struct SharedMemory {
  at::Tensor writable;
  at::Tensor readable;
  std::string error;  // Why there is none; the same on every rank.

  explicit operator bool() const { return error.empty(); }
};

// Collective. The memory is anonymous (memfd): it takes no room in /dev/shm, has no name to open
// and goes with the last process, however that ends. It starts as zeros.
SharedMemory share_memory(Channel& channel, int64_t size);

}  // namespace lazyshard
