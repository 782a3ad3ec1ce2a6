#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include <functional>
#include <thread>

#include "csrc/transport/transfer.h"

namespace lazyshard {

// A backend's collective.
//
// The host waits too, not just the stream. That keeps it at most one unit ahead of the device, so
// memory stays bounded, and lets it notice a peer that has not joined.
class WorkTransfer : public Transfer {
 public:
  WorkTransfer(c10::intrusive_ptr<c10d::Work> work, std::function<void()> finish)
      : work_(std::move(work)), finish_(std::move(finish)) {}

  bool poll() override {
    const auto deadline = std::chrono::steady_clock::now() + kTick;
    while (work_ && !work_->isCompleted()) {
      if (std::chrono::steady_clock::now() > deadline) {
        return false;
      }
      std::this_thread::sleep_for(std::chrono::microseconds(20));
    }
    if (work_) {
      std::exchange(work_, {})->wait();
    }
    if (finish_) {
      std::exchange(finish_, {})();
    }
    return true;
  }

 private:
  c10::intrusive_ptr<c10d::Work> work_;
  std::function<void()> finish_;
};

}  // namespace lazyshard
