#pragma once

#include "csrc/runtime/guards/guard.h"
#include "csrc/runtime/pin.h"

namespace lazyshard {

// Keeps tensors whole on this rank, in scratch copies, for code that reads raw pointers.
class Gathered final : public Guard {
 public:
  // A `watched` tensor comes alone, and must be lazy. If its copy has changed by the end, other
  // than through an op, that fails the job.
  // What is not `writable` needs no copy, and is only for code that is known to leave it alone.
  Gathered(std::vector<at::Tensor> tensors, bool watched, bool writable = true)
      : tensors_(std::move(tensors)), watched_(watched), writable_(writable) {}

  void enter() override;
  void leave(bool completed) override;

 private:
  std::pair<int64_t, uint64_t> look() const;

  std::vector<at::Tensor> tensors_;  // Until it is entered. The pins hold their storages alone.
  const bool watched_;
  const bool writable_;
  std::vector<Pin> pins_;
  const PinnableStorage* storage_ = nullptr;  // The watched one,
  const ShardedStorage* source_ = nullptr;    // and what it shows.
  std::pair<int64_t, uint64_t> before_;
};

}  // namespace lazyshard
