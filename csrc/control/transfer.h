#pragma once

#include <chrono>
#include <memory>

namespace lazyshard {

constexpr std::chrono::milliseconds kTick{10};

// Bytes in motion.
class Transfer {
 public:
  virtual ~Transfer() = default;

  // Blocks until this rank's side is complete (true) or for about one tick (false). Waiting in
  // ticks is what lets every wait notice a failure, a deadline or a stalled peer.
  virtual bool poll() = 0;

  // A rank that the transfer is waiting for, or -1 if that is not known.
  virtual int awaited_rank() const { return -1; }
};

using TransferPtr = std::unique_ptr<Transfer>;

}  // namespace lazyshard
