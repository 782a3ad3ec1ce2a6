// The part of a channel that waits, and that says what has gone wrong when a wait cannot end.

#include <c10/util/ScopeExit.h>

#include "csrc/transport/channel.h"
#include "csrc/transport/interrupts.h"

namespace lazyshard {
namespace {

constexpr std::chrono::milliseconds kSurveyTime{1000};
constexpr int kTicksToFindLoss = 20;
constexpr int kTicksPerPing = 50;
constexpr int kTicksPerInterruptCheck = 10;

class Departures final : public Transfer {
 public:
  Departures(const std::atomic<int>& count, int peers) : count_(count), peers_(peers) {}

  bool poll() override {
    if (count_ < peers_) {
      std::this_thread::sleep_for(kTick);
    }
    return count_ >= peers_;
  }

 private:
  const std::atomic<int>& count_;
  int peers_;
};

}  // namespace

bool Channel::poll(Transfer& transfer, Fault tolerated) {
  return naming_losses([&] { return transfer.poll(); }, tolerated);
}

// A dead peer's connections close at about the same time, but a write finds that out a little
// later.
void Channel::look_for_losses(Fault tolerated) {
  for (int tick = 0; tick < kTicksToFindLoss && fault_ <= tolerated; ++tick) {
    ping_all();
    if (linked_ != nullptr) {
      linked_->ping_all();
    }
    std::this_thread::sleep_for(kTick);
  }
  check(tolerated);
}

void Channel::await(Transfer& transfer, std::string_view doing,
                    const std::function<void()>& on_tick, Fault tolerated) {
  check(tolerated);
  if (poll(transfer, tolerated)) {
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
  auto deadline = Clock::now() + timeout_.load();
  do {
    check(tolerated);
    if (Clock::now() > deadline) {
      if (const bool all_answer = survey(); !all_answer || !leaving_) {
        if (poll(transfer, tolerated)) {  // A rank that has just finished does not answer.
          return;
        }
        fail(describe_timeout());
      }
      deadline = Clock::now() + timeout_.load();
    }
    awaited_rank_ = transfer.awaited_rank();
    if (++ticks == kTicksPerPing) {
      order_.set_stalled(true);
    }
    if (ticks % kTicksPerPing == 0 && transfer.awaited_rank() >= 0) {
      ping(transfer.awaited_rank());  // The wait may not be on a socket.
    }
    if (ticks % kTicksPerInterruptCheck == 0 || was_signalled()) {
      check_for_interrupt();
    }
    if (on_tick) {
      on_tick();
    }
  } while (!poll(transfer, tolerated));
}

void Channel::serve_until_all_leave() {
  post_to_all({.type = Message::Type::kLeaving});
  Departures departures(departures_, size_ - 1);
  await(departures, "for the other ranks to finish", {}, kReadable);
}

// A wait that is given up leaves its messages half exchanged, so training cannot go on.
void Channel::check_for_interrupt() {
  try {
    throw_if_interrupted();
  } catch (...) {
    report(c10::str("rank ", job_rank(), " was interrupted while it waited for the others."),
           Fault::kInterrupt);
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

// Asks where every rank stands, and returns whether all have said.
bool Channel::survey() {
  const std::string mine = standing();
  std::unique_lock lock(mutex_);
  standings_ = {{rank_, mine}};
  lock.unlock();
  post_to_all({.type = Message::Type::kQuery});
  lock.lock();
  const auto deadline =
      Clock::now() + (leaving_ ? std::max(timeout_.load(), kSurveyTime) : kSurveyTime);
  while (std::ssize(standings_) < size_ && !is_stopped() && Clock::now() < deadline) {
    outbox_changed_.wait_for(lock, kTick);
  }
  return std::ssize(standings_) == size_;
}

std::string Channel::describe_timeout() {
  const std::lock_guard lock(mutex_);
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
  if (failed() && !leaving_) {  // This rank has left its meeting, and may yet join the collective.
    return;
  }
  if (const auto deadlock = order_.find_deadlock(heartbeat)) {
    report(c10::str("rank ", job_rank(), " ", deadlock->mine, " while rank ", job_rank(source),
                    " waits for it in the program's own ", deadlock->op,
                    ". Every rank must make the same backward() calls, optimizer steps and writes "
                    "to sharded tensors, in the same order relative to its own collectives."),
           failed() ? Fault::kWrongValue : Fault::kDisagreement);
  }
}

void Channel::record_failure(const std::string& reason, Fault fault) {
  bool again = false;
  {
    const std::lock_guard lock(mutex_);
    again = failed();
    if (is_stopped() || (failed() && fault <= kReadable)) {
      return;
    }
    if (!failed()) {
      failure_ = reason;
    }
    if (fault > kReadable) {
      stoppage_ = reason;
    }
    fault_ = fault;
  }
  if (is_broken_rule(fault)) {
    order_.break_rule("lazyshard: " + reason, again);
  }
}

void Channel::report(const std::string& reason, Fault fault) noexcept {
  if (!failed() || (!is_stopped() && fault > kReadable)) {
    record_failure(reason, fault);
    post_to_all(
        {.type = Message::Type::kAbort, .number = static_cast<int64_t>(fault), .text = reason});
    if (linked_ != nullptr) {
      linked_->report(reason, fault);
    }
  }
}

void Channel::check(Fault tolerated) {
  if (const Fault fault = fault_; fault > tolerated) {
    order_.note_told();
    // Neither text changes once the fault is set.
    const bool of_a_read = tolerated != Fault::kNone && fault > kReadable;
    C10_THROW_ERROR(DistError, "lazyshard: " + (of_a_read ? stoppage_ : failure_));
  }
}

void Channel::fail(const std::string& reason, Fault fault) {
  report(reason, fault);
  order_.note_told();
  C10_THROW_ERROR(DistError, "lazyshard: " + failure_);
}

void Channel::lost(int peer) {
  fail(c10::str("rank ", job_rank(peer), " exited or was killed while rank ", job_rank(),
                " still needed it. Look for that rank's own error."));
}

}  // namespace lazyshard
