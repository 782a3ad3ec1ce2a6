#pragma once

#include <atomic>
#include <chrono>
#include <vector>

#include "csrc/control/communicator.h"

namespace lazyshard {

// Ends the communicators that a mesh has made for accelerators. destroy_process_group() does not
// know them, and a collective whose peer never comes spins until its communicator is aborted, which
// holds up every sync of the device. Safe to use from any thread.
class Teardown {
 public:
  // An aborted kernel may let its peers' kernels finish with stale data, so they get the time of
  // `grace` to hear of a failure first.
  explicit Teardown(std::chrono::milliseconds grace = std::chrono::seconds(1)) : grace_(grace) {}

  void add(CommunicatorPtr communicator);

  // For a job that has stopped. Returns at once. The communicators that are still busy after the
  // grace are aborted. The rest are left until close(): an abort frees memory, which waits for the
  // program's own kernels.
  void after_failure(const std::string& reason);
  // From then on, a collective that ends may have left anything in its outputs.
  bool may_have_aborted() const { return may_have_aborted_; }
  // Whether any was running then.
  bool was_busy() const { return *was_busy_; }

  // Shuts them down if all ranks do so `together`, or else aborts them. Waits a while for that.
  void close(bool together);

 private:
  const std::chrono::milliseconds grace_;
  std::mutex mutex_;
  std::vector<CommunicatorPtr> communicators_;
  std::chrono::steady_clock::time_point end_of_grace_;
  std::atomic<bool> may_have_aborted_ = false;
  const std::shared_ptr<std::atomic<bool>> was_busy_ = std::make_shared<std::atomic<bool>>();
};

}  // namespace lazyshard
