#include "csrc/control/watchdog.h"

#include <c10/util/ScopeExit.h>

#include "csrc/control/channel.h"
#include "csrc/process/interrupts.h"

namespace lazyshard {
namespace {

constexpr std::chrono::milliseconds kStatusTime{1000};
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

void Watchdog::watch(const std::shared_ptr<StreamWaits>& waits) {
  const std::lock_guard lock(mutex_);
  stream_waits_.push_back(waits);
}

std::vector<std::shared_ptr<StreamWaits>> Watchdog::stream_waits() {
  std::vector<std::shared_ptr<StreamWaits>> all;
  const std::lock_guard lock(mutex_);
  for (const std::weak_ptr<StreamWaits>& weak : stream_waits_) {
    if (auto waits = weak.lock()) {
      all.push_back(std::move(waits));
    }
  }
  return all;
}

void Watchdog::patrol() { std::ranges::for_each(stream_waits(), &StreamWaits::patrol); }

void Watchdog::confirm(Fault tolerated) {
  check(tolerated);
  if (std::ranges::any_of(stream_waits(), &StreamWaits::were_released)) {
    look_for_losses(tolerated);
    fail(c10::str("another rank stopped the job while rank ", global_rank_,
                  " read a tensor. Look for that rank's own error."));
  }
}

// False if that is no news: the job has failed already, and in no milder way.
bool Watchdog::record(const std::string& reason, Fault fault) {
  {
    const std::lock_guard lock(mutex_);
    const bool again = failed();
    if (is_stopped() || (again && fault <= kReadable)) {
      return false;
    }
    if (!again) {
      failure_ = reason;
    }
    if (fault > kReadable) {
      stoppage_ = reason;
    }
    fault_ = fault;
  }
  if (fault > kReadable) {
    patrol();
  }
  if (is_broken_rule(fault)) {
    order_.break_rule("lazyshard: " + reason, /*again=*/fault == Fault::kDeadlock);
  }
  return true;
}

// The sender has told its own row or column, and each of those tells the one that crosses it.
void Watchdog::spread(const std::string& reason, Fault fault, const Channel* heard_on) {
  if (!record(reason, fault)) {
    return;
  }
  if (fault > kReadable) {  // Until then every collective ends by itself, with the right values.
    teardown_.after_failure(reason);
  }
  for (Channel* channel : channels_) {
    if (channel != heard_on) {
      channel->post_to_all(
          {.type = Message::Type::kAbort, .number = static_cast<int64_t>(fault), .text = reason});
    }
  }
}

void Watchdog::report(const std::string& reason, Fault fault) noexcept {
  spread(reason, fault, nullptr);
}

void Watchdog::check(Fault tolerated) {
  if (const Fault fault = fault_; fault > tolerated) {
    order_.note_told();
    // Neither text changes once the fault is set.
    const bool of_a_read = tolerated != Fault::kNone && fault > kReadable;
    C10_THROW_ERROR(DistError, "lazyshard: " + (of_a_read ? stoppage_ : failure_));
  }
}

void Watchdog::fail(const std::string& reason, Fault fault) {
  report(reason, fault);
  order_.note_told();
  C10_THROW_ERROR(DistError, "lazyshard: " + failure_);
}

void Watchdog::fail_for_loss_of(int global_rank) {
  fail(c10::str("rank ", global_rank, " exited or was killed while rank ", global_rank_,
                " still needed it. Look for that rank's own error."));
}

void Watchdog::leave() {
  leaving_ = true;
  record(c10::str("rank ", global_rank_, " has left the job."), Fault::kLoss);
}

void Watchdog::handle(Channel& channel, int source, const Message& message) {
  switch (message.type) {
    case Message::Type::kAbort:
      spread(message.text,
             std::clamp(static_cast<Fault>(message.number), Fault::kInterrupt, Fault::kLoss),
             &channel);
      break;
    case Message::Type::kLeaving:
      ++departures_;
      break;
    case Message::Type::kQuery:
      channel.post(source, {.type = Message::Type::kStatus, .text = status()});
      break;
    case Message::Type::kStatus: {
      const std::lock_guard lock(mutex_);
      statuses_[channel.global_rank(source)] = message.text;
      break;
    }
    default:
      check_for_deadlock(channel.global_rank(source), message);
  }
}

// Each rank watches the next, so a death is found even if those who wait are waiting for others.
void Watchdog::send_heartbeat(Channel& channel) {
  ping(channel, channel.peers().front(), order_.heartbeat());
  patrol();
}

// Posting to a dead peer fails the job.
void Watchdog::ping(Channel& channel, int peer, const Message& message) {
  try {
    if (peer != channel.rank() && !is_stopped() && !leaving_) {
      channel.post(peer, message);
    }
  } catch (const c10::Error&) {  // Its loss is on record.
  }
}

// A backend may see a dead peer's connection close a little before the link does.
void Watchdog::look_for_losses(Fault tolerated) {
  for (int tick = 0; tick < kTicksToFindLoss && fault_ <= tolerated; ++tick) {
    for (Channel* channel : channels_) {
      for (const int peer : channel->peers()) {
        ping(*channel, peer);
      }
    }
    std::this_thread::sleep_for(kTick);
  }
  check(tolerated);
}

void Watchdog::check_for_deadlock(int sender, const Message& heartbeat) {
  if (failed() && !leaving_) {  // This rank has left its barrier, and may yet join the collective.
    return;
  }
  if (const auto deadlock = order_.find_deadlock(heartbeat)) {
    report(c10::str("rank ", global_rank_, " ", deadlock->mine, " while rank ", sender,
                    " waits for it in the program's own ", deadlock->op,
                    ". Every rank must make the same backward() calls outside no_sync, and the "
                    "same steps after those, in the same order relative to its own collectives."),
           failed() ? Fault::kDeadlock : Fault::kDisagreement);
  }
}

bool Watchdog::poll(Transfer& transfer, Fault tolerated) {
  const bool done = naming_losses([&] { return transfer.poll(); }, tolerated);
  if (teardown_.may_have_aborted()) {
    check(tolerated);  // An aborted collective looks complete.
  }
  return done;
}

void Watchdog::await(Channel& channel, Transfer& transfer, std::string_view doing,
                     Fault tolerated) {
  const auto now = std::chrono::steady_clock::now;
  check(tolerated);
  if (poll(transfer, tolerated)) {
    return;
  }
  std::unique_lock lock(mutex_);
  const auto wait = waits_.emplace(waits_.end());
  wait->doing = doing;
  lock.unlock();
  int ticks = 0;
  const auto done = c10::make_scope_exit([&] {
    if (ticks >= kTicksPerPing) {
      order_.set_stalled(false);
    }
    lock.lock();
    waits_.erase(wait);
  });
  auto deadline = now() + channel.timeout();
  do {
    check(tolerated);
    const int awaited = transfer.awaited_rank();
    wait->awaited = awaited >= 0 ? channel.global_rank(awaited) : -1;
    if (now() > deadline) {
      if (const bool all_answer = collect_statuses(channel); !all_answer || !leaving_) {
        if (poll(transfer, tolerated)) {  // A rank that has just finished does not answer.
          return;
        }
        fail(describe_timeout(channel));
      }
      deadline = now() + channel.timeout();
    }
    if (++ticks == kTicksPerPing) {
      order_.set_stalled(true);
    }
    if (ticks % kTicksPerPing == 0 && awaited >= 0) {
      ping(channel, awaited);  // The wait may not be on a socket.
    }
    if (ticks % kTicksPerInterruptCheck == 0 || was_signalled()) {
      check_for_interrupt();
    }
  } while (!poll(transfer, tolerated));
}

// A wait that is given up leaves its messages half exchanged, so training cannot go on.
void Watchdog::check_for_interrupt() {
  try {
    throw_if_interrupted();
  } catch (...) {
    report(c10::str("rank ", global_rank_, " was interrupted while it waited for the others."),
           Fault::kInterrupt);
    throw;
  }
}

void Watchdog::serve_until_all_leave(Channel& channel) {
  channel.post_to_all({.type = Message::Type::kLeaving});
  Departures departures(departures_, channel.size() - 1);
  await(channel, departures, "for the other ranks to finish", kReadable);
}

void Watchdog::set_position(std::string_view position, int64_t epoch) {
  const std::lock_guard lock(mutex_);
  position_ = position;
  epoch_ = epoch;
}

std::string Watchdog::status() {
  const std::lock_guard lock(mutex_);
  std::vector<std::string> waits;
  for (const Wait& wait : waits_) {
    const int awaited = wait.awaited;
    waits.push_back(c10::str(wait.doing, awaited < 0 ? "" : c10::str(" (on rank ", awaited, ")")));
  }
  return c10::str(waits.empty() ? "is in the program's own code" : "is waiting ",
                  c10::Join(" and ", waits), ", after fence ", epoch_, " (", position_, ")");
}

// Returns whether every rank has answered.
bool Watchdog::collect_statuses(Channel& channel) {
  const auto now = std::chrono::steady_clock::now;
  const std::string mine = status();
  std::unique_lock lock(mutex_);
  statuses_ = {{channel.global_rank(), mine}};
  lock.unlock();
  channel.post_to_all({.type = Message::Type::kQuery});
  const auto all_answered = [&] {
    const std::lock_guard held(mutex_);
    return std::ranges::all_of(
        channel.peers(), [&](int peer) { return statuses_.contains(channel.global_rank(peer)); });
  };
  const auto deadline = now() + (leaving_ ? std::max(channel.timeout(), kStatusTime) : kStatusTime);
  while (!all_answered() && !is_stopped() && now() < deadline) {
    std::this_thread::sleep_for(kTick);
  }
  return all_answered();
}

std::string Watchdog::describe_timeout(const Channel& channel) {
  const std::lock_guard lock(mutex_);
  std::string text = c10::str("rank ", global_rank_, " timed out after ",
                              std::chrono::duration<double>(channel.timeout()).count(), " s.");
  for (int rank = 0; rank < channel.size(); ++rank) {
    const auto found = statuses_.find(channel.global_rank(rank));
    text += c10::str("\n  rank ", channel.global_rank(rank), " ",
                     found != statuses_.end() ? found->second : "does not answer");
  }
  return text +
         "\nEvery rank must make the same writes, backward() calls and optimizer steps. If a rank "
         "is only slow, pass a longer timeout to shard().";
}

}  // namespace lazyshard
