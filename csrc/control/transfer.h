#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <thread>

#include "csrc/device/streams.h"

namespace lazyshard {

constexpr std::chrono::milliseconds kTick{10};

// Asks `has_ended` for about one tick, for what cannot be slept on.
template <typename Question>
bool poll_for_a_tick(Question has_ended) {
  const auto deadline = std::chrono::steady_clock::now() + kTick;
  while (!has_ended()) {
    if (std::chrono::steady_clock::now() > deadline) {
      return false;
    }
    std::this_thread::sleep_for(std::chrono::microseconds(20));
  }
  return true;
}

// Bytes in motion.
class Transfer {
 public:
  virtual ~Transfer() = default;

  // Blocks until this rank's side is complete (true) or for about one tick (false). Waiting in
  // ticks is what lets every wait notice a failure, a deadline or a stalled peer. On a device,
  // complete means enqueued. See Note [Stream lifetime].
  virtual bool poll() = 0;

  // A rank that the transfer is waiting for, or -1 if that is not known.
  virtual int awaited_rank() const { return -1; }
  // The caller cannot go on without it, so it no longer waits for the program's own collectives to
  // catch up with the other ranks'. See Note [Offers].
  virtual void insist() {}
  // Nobody needs it. If it is an offer that is still open, it is declined. For any thread.
  virtual void withdraw() {}

  // Once it is complete: where it ends on the device, and whether it was an offer that lapsed.
  virtual StreamPoint end() const { return nullptr; }
  virtual bool was_declined() const { return false; }
};

using TransferPtr = std::unique_ptr<Transfer>;

// A wait for something else, whose `poll` takes about a tick too.
class Condition final : public Transfer {
 public:
  explicit Condition(std::function<bool()> poll) : poll_(std::move(poll)) {}
  bool poll() override { return poll_(); }

 private:
  const std::function<bool()> poll_;
};

}  // namespace lazyshard
