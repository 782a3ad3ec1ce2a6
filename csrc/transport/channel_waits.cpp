// The part of a channel that waits, and that says what has gone wrong when a wait cannot end.

#include <c10/util/ScopeExit.h>

#include "csrc/tensor/hash.h"
#include "csrc/transport/channel.h"
#include "csrc/transport/interrupts.h"

namespace lazyshard {
namespace {

constexpr std::chrono::milliseconds kSurveyTime{1000};
constexpr int kTicksPerPing = 50;
constexpr int kTicksPerInterruptCheck = 10;

}  // namespace

bool Channel::poll(Transfer& transfer) {
  try {
    return transfer.poll();
  } catch (const std::exception&) {
    ping_all();
    if (linked_ != nullptr) {
      linked_->ping_all();
    }
    check();
    throw;
  }
}

void Channel::await(Transfer& transfer, std::string_view doing,
                    const std::function<void()>& on_tick) {
  check();
  if (poll(transfer)) {
    return;
  }
  const auto set_waiting = [&](std::string_view text) {
    const std::lock_guard lock(mutex_);
    waiting_ = text;
  };
  set_waiting(doing);
  int ticks = 0;
  const auto done = c10::make_scope_exit([&] {
    set_waiting({});
    if (ticks >= kTicksPerPing) {
      order_.set_stalled(false);
    }
  });
  const auto deadline = Clock::now() + timeout_.load();
  do {
    check();
    if (Clock::now() > deadline) {
      fail(survey());
    }
    awaited_rank_ = transfer.awaited_rank();
    if (++ticks == kTicksPerPing) {
      order_.set_stalled(true);
    }
    if (ticks % kTicksPerPing == 0 && transfer.awaited_rank() >= 0) {
      ping(transfer.awaited_rank());  // The wait may not be on a socket.
    }
    if (ticks % kTicksPerInterruptCheck == 0) {
      check_for_interrupt();
    }
    if (on_tick) {
      on_tick();
    }
  } while (!poll(transfer));
}

// A wait that is given up leaves its messages half exchanged, so the job cannot go on.
void Channel::check_for_interrupt() {
  try {
    throw_if_interrupted();
  } catch (...) {
    report(c10::str("rank ", job_rank(), " was interrupted while it waited for the others."));
    throw;
  }
}

std::string Channel::waiting() {
  const std::lock_guard lock(mutex_);
  const int peer = awaited_rank_;
  return c10::str(waiting_,
                  waiting_.empty() || peer < 0 ? "" : c10::str(" (on rank ", job_rank(peer), ")"));
}

std::string Channel::standing() {
  std::string wait = waiting();
  if (wait.empty() && linked_ != nullptr) {
    wait = linked_->waiting();
  }
  const std::lock_guard lock(mutex_);
  return c10::str(wait.empty() ? "is in the program's own code" : "is waiting ", wait,
                  ", after fence ", epoch_, " (", position_, ")");
}

std::string Channel::survey() {
  post_to_all({.type = Message::Type::kQuery});
  const std::string mine = standing();
  std::unique_lock lock(mutex_);
  standings_[rank_] = mine;
  const auto deadline = Clock::now() + kSurveyTime;
  while (std::ssize(standings_) < size_ && Clock::now() < deadline) {
    outbox_changed_.wait_for(lock, kTick);
  }
  std::string text = c10::str("rank ", job_rank(), " timed out after ",
                              std::chrono::duration<double>(timeout_.load()).count(), " s.");
  for (int rank = 0; rank < size_; ++rank) {
    const auto found = standings_.find(rank);
    text += c10::str("\n  rank ", job_rank(rank), " ",
                     found != standings_.end() ? found->second : "does not answer");
  }
  return text +
         "\nEvery rank must make the same writes, backward() calls and optimizer steps. If a rank "
         "is only slow, pass a longer timeout to shard().";
}

void Channel::set_position(std::string_view position, int64_t epoch) {
  const std::lock_guard lock(mutex_);
  position_ = position;
  epoch_ = epoch;
}

void Channel::check_for_deadlock(int source, const Message& heartbeat) {
  if (const auto deadlock = order_.find_deadlock(heartbeat)) {
    report(c10::str("rank ", job_rank(), " ", deadlock->mine, " while rank ", job_rank(source),
                    " waits for it in the program's own ", deadlock->op,
                    ". Every rank must make the same backward() calls, optimizer steps and writes "
                    "to sharded tensors, in the same order relative to its own collectives."),
           hash_text(deadlock->group));
  }
}

void Channel::record_failure(const std::string& reason, uint64_t stuck_group) {
  {
    const std::lock_guard lock(mutex_);
    if (failure_.empty()) {
      failure_ = reason;
      failed_ = true;
    }
  }
  if (stuck_group != 0) {
    order_.end_wait(stuck_group, "lazyshard: " + reason);
  }
}

void Channel::report(const std::string& reason, uint64_t stuck_group) noexcept {
  if (!failed_) {
    record_failure(reason, stuck_group);
    post_to_all({.type = Message::Type::kAbort,
                 .number = static_cast<int64_t>(stuck_group),
                 .text = reason});
    if (linked_ != nullptr) {
      linked_->report(reason, stuck_group);
    }
  }
}

void Channel::check() {
  // The text never changes once the flag is set.
  TORCH_CHECK_WITH(DistError, !failed_, "lazyshard: ", failure_);
}

void Channel::fail(const std::string& reason) {
  report(reason);
  C10_THROW_ERROR(DistError, "lazyshard: " + failure_);
}

void Channel::lost(int peer) {
  fail(c10::str("rank ", job_rank(peer), " exited or was killed while rank ", job_rank(),
                " still needed it. Look for that rank's own error."));
}

}  // namespace lazyshard
