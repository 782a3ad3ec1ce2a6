#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include <deque>
#include <functional>
#include <thread>

#include "csrc/control/communicator.h"
#include "csrc/control/transfer.h"
#include "csrc/device/streams.h"

namespace lazyshard {

// A backend's collectives, and what follows them on the device.
//
// The host waits too, not just the stream. That keeps it at most one unit ahead of the device, so
// memory stays bounded, and lets it notice a peer that has not joined. See Note [Stream lifetime].
class WorkTransfer : public Transfer {
 public:
  // It starts when all before it has ended, and returns the point at which it will have.
  using Step = std::function<StreamPoint()>;

  explicit WorkTransfer(c10::Device device) : device_(device) {}

  void launch(const CommunicatorPtr& communicator, Communicator::Launch collective) {
    works_.push_back({communicator, communicator->launch(collective)});
  }
  void then(Step step) { steps_.push_back(std::move(step)); }
  // Keeps memory from being freed or reused until the end.
  const at::Tensor& keep(at::Tensor memory) { return memory_.emplace_back(std::move(memory)); }

  bool poll() override {
    const auto deadline = std::chrono::steady_clock::now() + kTick;
    while (!advance()) {
      if (std::chrono::steady_clock::now() > deadline) {
        return false;
      }
      std::this_thread::sleep_for(std::chrono::microseconds(20));
    }
    return true;
  }

 private:
  struct Collective {
    CommunicatorPtr communicator;
    WorkPtr work;
  };

  bool advance() {
    for (; !works_.empty(); works_.pop_front()) {
      const auto& [communicator, work] = works_.front();
      if (!work->isCompleted()) {
        return false;
      }
      // gloo calls a work complete once it has queued the copy back to the device. wait() orders
      // the current stream after that copy.
      const OnSideStream on_side(Side::kWait, device_, nullptr);
      work->wait();
      point_ = mark_stream(device_);
      communicator->note_end(work);
    }
    while (!point_ || point_->query()) {
      point_.reset();
      if (steps_.empty()) {
        memory_.clear();
        return true;
      }
      point_ = steps_.front()();
      steps_.pop_front();
    }
    return false;
  }

  const c10::Device device_;
  std::deque<Collective> works_;
  std::deque<Step> steps_;
  StreamPoint point_;
  std::deque<at::Tensor> memory_;
};

}  // namespace lazyshard
