#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include <functional>

#include "csrc/control/transfer.h"

namespace lazyshard {

// A backend's collective on host memory, and the step that follows it.
class WorkTransfer final : public Transfer {
 public:
  explicit WorkTransfer(
      c10::intrusive_ptr<c10d::Work> work, std::function<void()> then = [] {})
      : work_(std::move(work)), then_(std::move(then)) {}

  bool poll() override {
    if (work_ && poll_for_a_tick([&] { return work_->isCompleted(); })) {
      work_->wait();
      work_.reset();
      std::exchange(then_, {})();
    }
    return !work_;
  }

 private:
  c10::intrusive_ptr<c10d::Work> work_;
  std::function<void()> then_;
};

}  // namespace lazyshard
