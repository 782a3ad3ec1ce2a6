#include "csrc/runtime/fences.h"

#include <c10/util/ScopeExit.h>
#include <pthread.h>

#include "csrc/device/no_dispatch_guard.h"
#include "csrc/runtime/origins.h"
#include "csrc/runtime/runtime.h"
#include "csrc/runtime/scopes.h"
#include "csrc/util/hash.h"
#include "csrc/util/profiler_scope.h"

namespace lazyshard {
namespace {

// What a fence itself asks of the ranks. These flags follow the caller's.
struct FenceFlags {
  bool away_from_home;
  bool unsettled;
  bool edited;
  bool has_private;
  std::vector<bool> held;
  bool private_alike = false;
  bool riders_alike = false;

  void append_to(std::vector<bool>& flags, uint64_t private_digest, uint64_t riders) const {
    flags.insert(flags.end(), {away_from_home, unsettled, edited, has_private});
    append_value(flags, private_digest);
    append_value(flags, riders);
    flags.insert(flags.end(), held.begin(), held.end());
  }
  static FenceFlags split_from(std::vector<bool>& flags, ptrdiff_t callers) {
    FenceFlags own{flags[callers],
                   flags[callers + 1],
                   flags[callers + 2],
                   flags[callers + 3],
                   {flags.begin() + callers + 4 + 2 * kValueFlags, flags.end()},
                   is_one_value(flags, callers + 4),
                   is_one_value(flags, callers + 4 + kValueFlags)};
    flags.resize(callers);
    return own;
  }
};

}  // namespace

std::vector<bool> Fences::fence(std::string_view topic, Phase next, std::vector<bool> flags) {
  const auto held = runtime_.lock_to_write();
  const NoDispatchGuard hidden;
  const ProfilerScope fencing("fence at", topic);
  runtime_.watchdog.check();
  runtime_.refuse_capture(runtime_.accelerator, "is at", topic);
  return runtime_.watchdog.or_fail(topic, [&] { return end_epoch(topic, next, std::move(flags)); });
}

std::vector<bool> Fences::end_epoch(std::string_view topic, Phase next, std::vector<bool> flags) {
  ShardStore& store = runtime_.store;
  Epoch& epoch = runtime_.epoch;
  const auto& transports = runtime_.transports.all();

  // This rank's reads end, and it says where it stands.
  FenceVote votes;
  if (!epoch.paused) {
    votes.trace = runtime_.prefetcher.end_epoch();
    runtime_.pins.end_epoch();
  }
  runtime_.gathers.await_all();
  release_origins();
  const bool edited = runtime_.edits.take_news();
  ShardStore::Holdings holdings = store.holdings();
  const auto callers = std::ssize(flags);
  const PrivateValues::Ballot privates =
      epoch.paused || topic == kEnd ? PrivateValues::Ballot() : runtime_.privates.ballot();
  const bool ends_scope = epoch.phase == Phase::kScope && next != Phase::kScope;
  Offers& offers = runtime_.mesh.offers();
  const uint64_t riders = offers.take_riders([&] {
    if (ends_scope && topic != kEnd) {
      runtime_.prefetcher.anticipate_forward();
    }
  });
  FenceFlags{holdings.away_from_home, holdings.unsettled, edited, !privates.entries.empty(),
             std::move(holdings.held)}
      .append_to(flags, privates.digest, riders);
  votes.flags = std::move(flags);
  std::ranges::for_each(transports, &Transport::end_reads);
  if (ends_scope) {
    publish_homes();
  }
  barrier(topic, [&] {
    if (topic != kStep) {
      digest_device_hashes();
    }
    votes = runtime_.mesh.vote(topic, store.digest(), std::move(votes));
  });
  const FenceFlags any = FenceFlags::split_from(votes.flags, callers);
  offers.decide_riders(any.riders_alike);
  if (!any.riders_alike) {
    runtime_.gathers.await_all();
  }

  // Every rank's reads end, and then the homes may change.
  std::ranges::for_each(transports, &Transport::await_readers);
  if (any.edited) {
    store.invalidate_caches();
  }
  const bool reconciled =
      any.has_private && runtime_.privates.reconcile(privates, any.private_alike);
  store.settle(any.held, epoch.paused);
  const auto shares_homes = [](const auto& transport) { return transport->traits.shares_homes; };
  const bool homes_have_changed =
      any.away_from_home || reconciled || (!ends_scope && (any.unsettled || any.edited));
  if (homes_have_changed && next != Phase::kScope &&
      std::ranges::any_of(transports, shares_homes)) {
    publish_homes();
    agree("the return of shards to shared memory", 0);
  }

  retired_bytes_ = 0;
  store.start_epoch();
  offers.begin_epoch(store.epoch());
  if (!epoch.paused) {
    if (votes.trace) {
      runtime_.prefetcher.keep_trace();
    }
    drop_unused_models();
    epoch = {next, epoch.phase == Phase::kBackward && next == Phase::kForward};
    runtime_.prefetcher.begin_epoch();
  }
  runtime_.server.catch_up();
  return std::move(votes.flags);
}

// See Note [Reading in place].
void Fences::publish_homes() {
  const auto& transports = runtime_.transports.all();
  std::ranges::for_each(transports, &Transport::join_writers);
  for (const auto& model : runtime_.models) {
    for (const auto& unit : model->units) {
      unit->layout.refresh();
    }
  }
  std::ranges::for_each(transports, &Transport::publish);
}

void Fences::barrier(std::string_view topic, c10::function_ref<void()> vote) {
  runtime_.store.reach_barrier();
  runtime_.server.catch_up();
  runtime_.mesh.reach_barrier(topic, runtime_.store.epoch());
  vote();
  runtime_.mesh.pass_barrier();
  runtime_.store.pass_barrier();
}

// See Note [Fingerprints].
void Fences::digest_device_hashes() {
  if (StreamPoint point = runtime_.store.last_device_hash()) {
    runtime_.channel.await_on_host(std::move(point), "for its device");
    runtime_.store.digest_device_hashes();
  }
}

void Fences::drop_unused_models() {
  std::erase_if(runtime_.models, [&](const std::unique_ptr<Model>& model) {
    if (model->units.front()->layout.view.defined()) {
      model->cache->clear();  // It only stands in until written shards are home again.
    }
    if (model->is_in_use()) {
      return false;
    }
    for (const auto& unit : model->units) {
      runtime_.gathers.await(*unit);
      runtime_.prefetcher.forget(*unit);
      for (const ShardPtr& shard : unit->shards) {  // A backward may still hold one.
        shard->gather.unit = shard->gather.unit != unit.get() ? shard->gather.unit : nullptr;
      }
    }
    return true;
  });
}

void Fences::agree(std::string_view op, uint64_t value) {
  barrier(op,
          [&] { vote(runtime_.channel, runtime_.store, op, mix(runtime_.store.digest(), value)); });
}

bool Fences::is_alike(std::string_view op, uint64_t value) {
  const auto held = runtime_.lock_to_write();
  std::vector<bool> flags;
  append_value(flags, value);
  barrier(op, [&] { flags = runtime_.mesh.vote(op, runtime_.store.digest(), {flags}).flags; });
  return is_one_value(flags);
}

// In lockstep the others may be waiting for this rank's part of some other work, so they agree
// first.
void Fences::before_collective(std::string_view op, c10::function_ref<std::vector<int>()> ranks) {
  if (!(in_lockstep() || runtime_.edits.is_busy()) || !runtime_.mesh.order().is_fence_thread()) {
    return;
  }
  const auto held = runtime_.lock_to_write();
  const NoDispatchGuard hidden;
  runtime_.edits.announce();
  if (const Channel& row = runtime_.channel; in_lockstep() && row.size() > 1) {
    const std::vector<int> members = ranks();
    const auto takes_part = [&](int peer) {
      return std::ranges::find(members, row.global_rank(peer)) != members.end();
    };
    if (std::ranges::all_of(row.peers(), takes_part)) {
      agree(c10::str("the program's own ", op), 0);
    }
  }
}

void Fences::retire(int64_t bytes) {
  constexpr int64_t kBookkeeping = 1024;
  const auto held = runtime_.lock_to_write();
  count_retired(bytes + kBookkeeping);
  if (has_retired_too_much()) {
    fence("the release of old values", runtime_.epoch.phase);
  }
}

// Out of lockstep, a collective's operand is often private on its root, which then reads nothing.
bool Fences::reads_together() const {
  return in_lockstep() || (in_scope() && !ProgramsCall::is_running());
}

void Fences::own_scope() {
  scope_thread_ = std::this_thread::get_id();
  pthread_getcpuclockid(pthread_self(), &scope_clock_);
}

void Fences::enter_scope(std::string_view topic) {
  const auto held = runtime_.lock_to_write();
  if (in_scope() && !in_lockstep()) {
    fence(topic, Phase::kScope);
  }
  open_scope(topic, {});
  begin_lockstep();
}

std::vector<bool> Fences::enter_step(std::vector<bool> flags) {
  const auto held = runtime_.lock_to_write();
  return open_scope(kStep, std::move(flags));
}

std::vector<bool> Fences::open_scope(std::string_view topic, std::vector<bool> flags) {
  TORCH_CHECK(
      scope_depth_ == 0 || in_scope(), "lazyshard: two threads of rank ",
      runtime_.channel.global_rank(),
      " are in an optimizer step or collective scope at once. Run them one after the other.");
  if (scope_depth_ == 0) {
    runtime_.casts.make_all_plain();  // Inside, no rank may read alone.
    flags = fence(topic, Phase::kScope, std::move(flags));
    own_scope();
  }
  ++scope_depth_;
  return flags;
}

void Fences::leave_scope(bool completed) {
  const auto held = runtime_.lock_to_write();
  TORCH_CHECK(in_scope(), "lazyshard: rank ", runtime_.channel.global_rank(),
              " left a collective scope that it had not entered.");
  lockstep_from_ = scope_depth_ > lockstep_from_ ? lockstep_from_ : INT_MAX;
  if (--scope_depth_ > 0) {
    return;
  }
  scope_thread_ = std::thread::id();
  const auto written = runtime_.pins.take_written_while_held();
  const auto end = c10::make_scope_exit([&] { overwriting_ = false; });
  if (completed) {
    fence("the end of a step or collective scope", Phase::kForward);
    for (const auto& storage : written) {
      runtime_.pins.after_write(*storage, /*in_scope=*/false);
    }
  }
}

void Fences::pause(std::string_view topic, std::vector<bool> flags,
                   c10::function_ref<void(const std::vector<bool>&)> body) {
  {
    const std::lock_guard held(runtime_.lock);
    runtime_.epoch.paused = true;
    scope_depth_ = lockstep_from_ = 1;
    own_scope();
  }
  const auto resume = c10::make_scope_exit([&] {
    const std::lock_guard held(runtime_.lock);
    runtime_.epoch.paused = false;
    scope_depth_ = 0;
    lockstep_from_ = INT_MAX;
    scope_thread_ = std::thread::id();
  });
  body(fence(topic, Phase::kScope, std::move(flags)));
}

// In a scope the owners write in place, so the version that another thread asks for may be gone.
// But a scope whose thread sleeps, or has long written nothing, may be waiting for this very
// thread. Then the read goes ahead, and versions make it right or an error.
void Fences::await_end_of_scope() {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::seconds kAsleep{1};
  constexpr std::chrono::seconds kIdle{60};
  if (runtime_.lock.is_nested() || is_in_signal_handler()) {
    return;
  }
  const WithoutGil released;
  const ShardStore& store = runtime_.store;
  int64_t writes = -1;
  timespec used{};
  Clock::time_point ran;
  Clock::time_point wrote;
  while (scope_depth_ > 0 && shared_epoch_ != store.epoch()) {
    const timespec before = used;
    clock_gettime(scope_clock_, &used);
    const Clock::time_point now = Clock::now();
    if (std::exchange(writes, store.writes()) != store.writes() || overwriting_) {
      ran = wrote = now;
    } else if (used.tv_sec != before.tv_sec || used.tv_nsec != before.tv_nsec) {
      ran = now;
    }
    if (now - ran > kAsleep || now - wrote > kIdle) {
      shared_epoch_ = store.epoch();
    }
    runtime_.lock.unlock();
    std::this_thread::sleep_for(std::chrono::microseconds(200));
    runtime_.lock.lock_to_read();
  }
}

}  // namespace lazyshard
