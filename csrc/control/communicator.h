#pragma once

#include <c10/core/Device.h>
#include <c10/util/FunctionRef.h>

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "csrc/compat/c10d_fwd.h"

namespace lazyshard {

// A c10d backend of the engine's own, and the collectives that it has open. Safe to use from any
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

  WorkPtr launch(Launch collective);
  // Call it when the host has seen the collective end, so that its work may go.
  void note_end(const WorkPtr& work);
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
  void end(void (c10d::Backend::*ending)());

  const BackendPtr backend_;
  const c10::Device device_;
  const bool may_abort_;

  std::mutex mutex_;
  int launching_ = 0;
  std::vector<WorkPtr> open_;
  std::string refusal_;

  std::mutex ending_;
  bool has_ended_ = false;
};

using CommunicatorPtr = std::shared_ptr<Communicator>;

}  // namespace lazyshard
