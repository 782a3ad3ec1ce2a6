#pragma once

#include <functional>

#include "csrc/control/transfer.h"

namespace lazyshard {

// Work that has been enqueued on a side stream. See Note [Stream lifetime].
class DeviceTransfer final : public Transfer {
 public:
  // `origin` is the stream that started it.
  DeviceTransfer(std::optional<c10::Stream> origin, StreamPoint end)
      : origin_(origin), end_(std::move(end)) {}
  ~DeviceTransfer() override {
    try {
      hold_origin();                   // Its memory is about to be freed, though nobody has waited.
    } catch (const std::exception&) {  // The device has failed, and says so again at its next use.
    }
  }

  // Makes the host wait for the end too, and then run `step`.
  void end_on_host(std::function<void()> step = [] {}) { on_host_ = std::move(step); }

  bool poll() override {
    if (on_host_) {
      if (end_ && !poll_for_a_tick([&] { return end_->query(); })) {
        return false;
      }
      std::exchange(on_host_, {})();
    }
    if (end_ && origin_ != current_stream(end_->device())) {
      hold_origin();
    }
    wait_for(end_);
    origin_.reset();
    return true;
  }
  StreamPoint end() const override { return end_; }

 private:
  void hold_origin() const {
    if (end_ && origin_) {
      end_->block(*origin_);
    }
  }

  std::optional<c10::Stream> origin_;
  const StreamPoint end_;
  std::function<void()> on_host_;
};

}  // namespace lazyshard
