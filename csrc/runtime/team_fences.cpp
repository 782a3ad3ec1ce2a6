// The part of a team that meets the other ranks: fences, scopes and the exit handshake.

#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>
#include <pthread.h>

#include <iostream>

#include "csrc/device/no_dispatch_guard.h"
#include "csrc/runtime/activity.h"
#include "csrc/runtime/team.h"
#include "csrc/tensor/hash.h"
#include "csrc/tensor/origins.h"
#include "csrc/transport/work_transfer.h"

namespace lazyshard {

std::vector<bool> Team::fence(std::string_view topic, Phase next, std::vector<bool> flags) {
  const auto held = lock();
  const NoDispatchGuard hidden;
  const Activity meeting("fence at", topic);
  channel_.check();
  refuse_capture(device_, "is at", topic);
  return channel_.or_fail(topic, [&] { return hold_fence(topic, next, std::move(flags)); });
}

void Team::hold_meeting(std::string_view topic, c10::function_ref<void()> meet) {
  ledger_.reach_meeting();
  unplanned_.catch_up();
  mesh_.reach_fence(topic);
  meet();
  mesh_.order().pass_fence();
  ledger_.pass_meeting();
}

// See Note [Fingerprints].
void Team::compare_device_hashes() {
  if (StreamPoint point = ledger_.last_device_hash()) {
    WorkTransfer copies(device_);
    copies.then([&] { return point; });
    channel_.await(copies, "for its device");
    ledger_.remark_device_hashes();
  }
}

std::vector<bool> Team::hold_fence(std::string_view topic, Phase next, std::vector<bool> flags) {
  const std::optional<uint64_t> trace = paused_ ? std::nullopt : gatherer_.end_stretch();
  gatherer_.finish_arrivals();
  release_origins();
  const bool edited = edits_.take_news();
  const Ledger::Account account = ledger_.open_fence();
  const auto callers = std::ssize(flags);
  flags.insert(flags.end(), {account.away_from_home, edited});
  flags.insert(flags.end(), account.held.begin(), account.held.end());
  Ballot all;
  hold_meeting(topic, [&] {
    if (topic != kStep) {
      compare_device_hashes();
    }
    all = mesh_.meet(topic, ledger_.digest(), {planned_.reach(), trace, std::move(flags)});
  });
  paused_ ? planned_.pause(all.reach) : planned_.finish(all.reach);
  if (all.flags[callers + 1]) {
    ledger_.forget_caches();
  }
  ledger_.settle({all.flags.begin() + callers + 2, all.flags.end()}, paused_);
  if (transports_.shares_memory() && all.flags[callers] && next != Phase::kScope) {
    agree("the return of shards to shared memory", 0);  // Peers read them there without asking.
  }
  retired_bytes_ = 0;
  ledger_.start_epoch();
  if (!paused_) {
    if (all.trace) {
      gatherer_.keep_trace();
    }
    drop_unused_models();
    gatherer_.start_stretch(ledger_.epoch(), next);
  }
  unplanned_.catch_up();
  all.flags.resize(callers);
  return std::move(all.flags);
}

void Team::pause(std::string_view topic, std::vector<bool> flags,
                 c10::function_ref<void(const std::vector<bool>&)> body) {
  const auto set_paused = [&](bool paused) {
    const std::lock_guard held(mutex_);
    paused_ = paused;
    pthread_getcpuclockid(pthread_self(), &scope_clock_);
    gatherer_.set_paused(paused);
    scope_depth_ = paused ? 1 : 0;
    scope_thread_ = paused ? std::this_thread::get_id() : std::thread::id();
    planned_.resume();
  };
  set_paused(true);
  const auto resume = c10::make_scope_exit([&] { set_paused(false); });
  body(fence(topic, Phase::kScope, std::move(flags)));
}

void Team::agree(std::string_view op, size_t count) {
  hold_meeting(op, [&] { meet(channel_, ledger_, op, mix(ledger_.digest(), count), {}); });
}

bool Team::is_alike(std::string_view op, uint64_t value) {
  constexpr size_t kBits = 64;
  const auto held = lock();
  std::vector<bool> flags;  // Whether some rank has each bit set, and whether some has it clear.
  for (size_t bit = 0; bit < kBits; ++bit) {
    const bool set = (value >> bit & 1U) != 0;
    flags.insert(flags.end(), {set, !set});
  }
  hold_meeting(op, [&] { flags = mesh_.meet(op, ledger_.digest(), {0, {}, flags}).flags; });
  return std::ranges::count(flags, true) == kBits;
}

// In a scope the others may be waiting for this rank's part of some other work, so they meet first.
void Team::before_collective(std::string_view op, c10::function_ref<std::vector<int>()> ranks) {
  if (!(in_scope() || edits_.is_busy()) || !mesh_.order().is_fence_thread()) {
    return;
  }
  const auto held = lock();
  const NoDispatchGuard hidden;
  edits_.announce();
  if (in_scope() && size() > 1) {
    const std::vector<int> members = ranks();
    const auto takes_part = [&](int peer) {
      return std::ranges::find(members, channel_.job_rank(peer)) != members.end();
    };
    if (std::ranges::all_of(channel_.peers(), takes_part)) {
      agree(c10::str("the program's own ", op), 0);
    }
  }
}

void Team::drop_unused_models() {
  std::erase_if(models_, [&](const std::unique_ptr<Model>& model) {
    const bool unused = !model->is_in_use();
    for (size_t index = 0; unused && index < model->units.size(); ++index) {
      gatherer_.forget(*model->units[index]);
    }
    if (model->units.front()->mapping.defined()) {
      model->window->clear();  // It only stands in until written shards are home again.
    }
    return unused;
  });
}

void Team::enter_scope(std::string_view topic) {
  const auto held = lock();
  TORCH_CHECK(
      scope_depth_ == 0 || in_scope(), "lazyshard: two threads of rank ", job_rank(),
      " are in an optimizer step or collective scope at once. Run them one after the other.");
  if (scope_depth_ == 0) {
    for (const auto& cast : casts_.take_all()) {  // Inside, no rank may read alone.
      make_plain(*cast);
    }
    fence(topic, Phase::kScope);
    scope_thread_ = std::this_thread::get_id();
    pthread_getcpuclockid(pthread_self(), &scope_clock_);
    ledger_.set_in_scope(true);
  }
  ++scope_depth_;
}

void Team::leave_scope(bool completed) {
  const auto held = lock();
  TORCH_CHECK(in_scope(), "lazyshard: rank ", job_rank(),
              " left a collective scope that it had not entered.");
  if (--scope_depth_ == 0) {
    scope_thread_ = std::thread::id();
    const auto written = std::exchange(written_while_held_, {});
    const auto end = c10::make_scope_exit([&] {
      overwriting_ = false;
      ledger_.set_in_scope(false);
    });
    if (completed) {
      fence("the end of a step or collective scope", Phase::kForward);
      for (const auto& storage : written) {
        refresh_held(*storage);
      }
    }
  }
}

void Team::shake_hands() {
  constexpr std::string_view kEnd = "the end of the program";
  for (Channel* channel : mesh_.channels()) {
    channel->expect_departures();
  }
  const auto serve_on = c10::make_scope_exit([&] {
    if (channel_.failed() && channel_.fault() <= kReadable) {
      try {
        mesh_.reach_fence(kEnd);
        channel_.serve_until_all_leave();
      } catch (const c10::Error&) {  // Nobody is left to serve.
      }
    }
  });
  if (!channel_.failed()) {
    const c10::DeviceGuard on_device(device_);  // This may be a new thread.
    fence(kEnd, Phase::kScope);
  }
}

bool Team::leave(bool failing) {
  if (is_forked()) {
    return true;
  }
  const auto close = c10::make_scope_exit([&] { mesh_.close(); });
  // After Ctrl-C an error status says nothing against another rank's saving the weights.
  if (failing && channel_.fault() != Fault::kInterrupt) {
    channel_.report(c10::str("rank ", job_rank(),
                             " is exiting with an error. Look for that rank's own message."));
    return true;
  }
  try {
    if (mesh_.size() > 1 && is_in_use()) {
      const std::string untold = mesh_.order().untold();
      shake_hands();
      TORCH_CHECK_WITH(DistError, untold.empty(), untold);
    }
  } catch (const c10::Error& error) {
    std::cerr << error.what_without_backtrace() << '\n';
    return !mesh_.order().is_rule_broken();
  }
  return true;
}

}  // namespace lazyshard
