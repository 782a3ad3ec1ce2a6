#pragma once

#include <c10/core/Device.h>
#include <c10/util/FunctionRef.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <string>

#include "csrc/compat/c10d_fwd.h"

namespace lazyshard {

// A c10d backend of the engine's own, and how many collectives it has open. Safe to use from any
// thread, though the ranks must agree on the order of the launches.
class Communicator {
 public:
  using Launch = c10::function_ref<WorkPtr(c10d::Backend&)>;

  // Without `may_abort`, an abort would reach the program's own collectives, so there is none.
  Communicator(BackendPtr backend, c10::Device device, bool may_abort = true);
  ~Communicator();

  int rank() const;
  int size() const;
  bool is_gloo() const;

  // The collective is open from before it is issued, which may block, until note_end().
  WorkPtr launch(Launch collective);
  void note_end() { --open_; }
  bool is_busy() const { return open_ > 0; }

  // Call it at most once, before any end. Later launches throw `reason`, since after an abort torch
  // would connect anew and wait for a dead peer.
  void give_up(const std::string& reason);
  // Only the first of these has any effect, and a later one waits for it. A shutdown needs every
  // rank, and an abort leaves anything in the outputs of the open collectives.
  void abort();
  void shut_down();

 private:
  void end(void (c10d::Backend::*ending)());

  const BackendPtr backend_;
  const c10::Device device_;
  const bool may_abort_;
  std::atomic<int> open_ = 0;
  std::atomic<bool> given_up_ = false;
  std::string reason_ = "this rank has left the job.";
  std::mutex ending_;
  bool has_ended_ = false;
};

using CommunicatorPtr = std::shared_ptr<Communicator>;

}  // namespace lazyshard
