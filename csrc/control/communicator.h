#pragma once

#include <c10/core/Device.h>
#include <c10/util/FunctionRef.h>

#include <memory>
#include <mutex>
#include <string>

#include "csrc/compat/c10d_fwd.h"

namespace lazyshard {

// A c10d backend of the engine's own, and whether it is still at work. Safe to use from any
// thread, though the ranks must agree on the order of the launches.
class Communicator {
 public:
  using Launch = c10::function_ref<WorkPtr(c10d::Backend&)>;

  // Without `may_abort`, an abort would reach the program's own collectives, so there is none.
  Communicator(BackendPtr backend, c10::Device device, bool may_abort = true);
  ~Communicator();

  int rank() const;
  int size() const;
  bool is_gloo() const { return is_gloo_; }

  WorkPtr launch(Launch collective);
  // The same, as if it ran on the current stream. With gloo, the host waits for its end.
  void run(Launch collective);
  // Whether a collective is being issued, which may block, or is still running.
  bool is_busy();

  // Later launches throw `reason`, since after an abort torch would connect anew and wait for a
  // dead peer.
  void give_up(const std::string& reason);
  // Only the first of these has any effect, and a later one waits for it. A shutdown needs every
  // rank, and an abort leaves anything in the outputs of the open collectives.
  void abort();
  void shut_down();
  // Keeps the backend until the process ends, for when its destructor would hang or do harm.
  void abandon() const;

 private:
  void check_not_given_up();
  void end(void (c10d::Backend::*ending)());

  const BackendPtr backend_;
  const c10::Device device_;
  const bool may_abort_;
  const bool is_gloo_;

  std::mutex mutex_;
  int launching_ = 0;
  WorkPtr last_;  // They end in order.
  std::string refusal_;

  std::mutex ending_;
  bool has_ended_ = false;
};

using CommunicatorPtr = std::shared_ptr<Communicator>;

}  // namespace lazyshard
