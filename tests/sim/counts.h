#pragma once

#include <atomic>
#include <cstdint>

namespace sim {

// What costs time on a real device, since this process began.
struct Counts {
  std::atomic<int64_t> launches = 0;
  std::atomic<int64_t> host_syncs = 0;  // Waits, and queries of what may not have ended.
  std::atomic<int64_t> allocator_misses = 0;
  std::atomic<int64_t> bytes_through_host = 0;  // In either direction.
  std::atomic<int64_t> collectives = 0;
  std::atomic<int64_t> connections = 0;  // First uses of a kind and size of collective.
};

inline Counts& counts() {
  static Counts instance;
  return instance;
}

}  // namespace sim
