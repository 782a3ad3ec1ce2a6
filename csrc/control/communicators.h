#pragma once

#include <atomic>
#include <chrono>
#include <future>
#include <vector>

#include "csrc/control/c10d_fwd.h"

namespace lazyshard {

// Ends the communicators that a mesh has made for accelerators. destroy_process_group() does not
// know them, and a collective whose peer never comes spins until its communicator is aborted, which
// holds up every sync of the device. Safe to use from any thread.
class Communicators {
 public:
  Communicators();
  ~Communicators();

  void add(BackendPtr backend);

  // Returns at once. From then on, a collective that ends may have left anything in its outputs.
  void abort();
  bool are_aborted() const { return aborted_; }

  // Shuts down those that were not aborted, and waits a while for all to end.
  void close();

 private:
  void end_all(void (*end)(c10d::Backend&));

  std::mutex mutex_;
  std::vector<BackendPtr> open_;
  std::vector<std::future<void>> endings_;
  std::atomic<bool> aborted_ = false;
};

}  // namespace lazyshard
