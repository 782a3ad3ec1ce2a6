#include "csrc/runtime/team.h"

#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>
#include <pthread.h>

#include "csrc/device/no_dispatch_guard.h"
#include "csrc/runtime/activity.h"
#include "csrc/transport/scatter.h"

namespace lazyshard {
namespace {

// Old versions that a rank keeps for slower peers before a write waits for them instead.
constexpr int64_t kRetireBudget = int64_t{16} << 20U;

// How many forks lie between the first process and this one. Cheaper to read than getpid().
int fork_depth() {
  static int depth = 0;
  [[maybe_unused]] static const int hooked = pthread_atfork(nullptr, nullptr, [] { ++depth; });
  return depth;
}

}  // namespace

Team::Team(const Groups& groups, c10::Device device)
    : mesh_(groups, device, ledger_), process_(fork_depth()) {
  channel_.listen([this](int source, const Message& message) { handle(source, message); });
  mesh_.across().listen({});
}

Team::~Team() { mesh_.close(); }

void Team::check_process() const {
  TORCH_CHECK(process_ == fork_depth(), "lazyshard: a process forked from rank ", job_rank(),
              " used a sharded tensor. Give it a plain copy, from lazyshard.full_tensor(t).");
}

// A replay repeats the device's work alone: no gather, version or fence. It would read whatever has
// come to lie at the recorded addresses, and write behind the other ranks' backs.
void Team::refuse_capture(c10::Device device, std::string_view doing, std::string_view what) const {
  TORCH_CHECK(
      !is_capturing(device), "lazyshard: rank ", job_rank(), " is capturing a graph on ", device,
      " while it ", doing, " ", what,
      ", which a replay could not repeat. Do that outside the capture, or capture a plain "
      "copy from lazyshard.full_tensor. With torch.compile, use a mode without CUDA graphs.");
}

std::unique_lock<TeamLock> Team::lock() {
  check_process();
  return std::unique_lock(mutex_);
}

std::unique_lock<TeamLock> Team::lock_to_read() {
  check_process();
  mutex_.lock_to_read();
  return {mutex_, std::adopt_lock};
}

void Team::handle(int source, const Message& message) {
  if (message.type == Message::Type::kNudge) {
    planned_.handle_nudge(message);
  } else if (message.type == Message::Type::kRead || message.type == Message::Type::kNorm) {
    unplanned_.handle(source, message);
  } else {
    vote_.handle(message);
  }
}

void Team::release(Shard& shard) noexcept {
  if (process_ == fork_depth()) {  // After a fork, the ledger's lock may be held by nobody.
    ledger_.release(shard);
  }
}

void Team::pin(LazyStorage& storage, Shard& shard, c10::ScalarType dtype, bool writable) {
  const auto held = lock_to_read();
  if (!storage.is_plain() && (storage.pinned.copy.defined() || !gatherer_.stays_in_place(shard))) {
    refuse_capture(shard.device, "reads", shard.name);
  }
  retired_bytes_ += in_scope() ? shard.chunk_bytes() : 0;
  gatherer_.pin(storage, shard, dtype, writable);
}

void Team::unpin(LazyStorage& storage, Shard& shard) {
  mutex_.lock_to_read();
  const std::lock_guard held(mutex_, std::adopt_lock);
  gatherer_.unpin(storage, shard);
}

c10::intrusive_ptr<CastStorage> Team::cast(ShardedStorage& source, c10::ScalarType dtype,
                                           bool follows) {
  const auto held = lock_to_read();
  auto cast = c10::make_intrusive<CastStorage>(source, dtype, follows);
  if (!follows) {
    casts_.add(cast);
  }
  return cast;
}

void Team::make_plain(CastStorage& cast) {
  const auto held = lock();
  const NoDispatchGuard hidden;
  if (!cast.is_plain()) {
    Shard& shard = cast.source().shard();
    refuse_capture(shard.device, "copies a cast of", shard.name);
    const at::Tensor values = allocate_bytes(static_cast<int64_t>(cast.nbytes()), cast.device());
    gatherer_.pin(cast, shard, cast.dtype, /*writable=*/false);
    copy_bytes(span_of(values).data, {static_cast<std::byte*>(cast.mutable_data()), values.numel()},
               cast.device());
    gatherer_.unpin(cast, shard);
    cast.become_plain(values);
  }
}

void Team::make_casts_plain(const Shard& shard) {
  const auto held = lock();
  for (const auto& cast : casts_.take(shard)) {
    make_plain(*cast);
  }
}

at::Tensor Team::copy_of(Shard& shard) {
  const auto held = lock_to_read();
  const NoDispatchGuard hidden;
  if (!gatherer_.stays_in_place(shard)) {
    refuse_capture(shard.device, "reads", shard.name);
  }
  retired_bytes_ += in_scope() ? shard.chunk_bytes() : 0;
  return gatherer_.copy_of(shard);
}

std::vector<double> Team::norms(std::span<Shard* const> shards, double order) {
  const auto held = lock_to_read();
  const NoDispatchGuard hidden;
  std::vector<Shard*> unknown;
  std::vector<std::optional<double>> known;
  for (Shard* shard : shards) {
    refuse_capture(shard->device, "takes the norm of", shard->name);
    gatherer_.notice_edits(*shard);
    wants_gradient_norms_ = wants_gradient_norms_ || (order == 2 && shard->is_gradient);
    if (!known.emplace_back(order == 2 ? shard->norm : std::nullopt)) {
      unknown.push_back(shard);
    }
  }
  std::vector<double> answers;
  if (!unknown.empty()) {
    mutex_.while_waiting([&] { answers = unplanned_.norms(unknown, order); });
  }
  std::vector<double> norms;
  norms.reserve(known.size());
  auto answer = answers.begin();
  for (const std::optional<double>& norm : known) {
    norms.push_back(norm ? *norm : *answer++);
  }
  return norms;
}

at::Tensor Team::create(ShardPtr shard, c10::IntArrayRef sizes, c10::IntArrayRef strides,
                        std::string_view op) {
  const auto held = lock();
  const NoDispatchGuard hidden;
  refuse_capture(shard->device, "makes", shard->name);
  if (!shard->device.is_cpu()) {
    device_ = shard->device;
  }
  shard->temporary = in_scope();
  ledger_.add(shard, op);
  unplanned_.catch_up();
  const c10::ScalarType dtype = shard->dtype;
  return make_lazy_tensor(
      c10::Storage(c10::make_intrusive<ShardedStorage>(shared_from_this(), std::move(shard))),
      dtype, sizes, strides);
}

void Team::write(std::span<ShardedStorage* const> targets, std::string_view op,
                 c10::function_ref<void()> body) {
  const auto held = lock();
  const NoDispatchGuard hidden;
  channel_.check();
  if (!targets.empty()) {
    refuse_capture(targets.front()->device(), "writes to", targets.front()->shard().name);
  }
  const bool scoped = in_scope();
  std::vector<Shard*> shards;
  for (ShardedStorage* target : targets) {
    shards.push_back(&target->shard());
    make_casts_plain(target->shard());
    retired_bytes_ += scoped ? 0 : shards.back()->chunk_bytes();
  }
  const Phase phase = gatherer_.phase();
  const bool fenced = retired_bytes_ > kRetireBudget;
  if (fenced) {
    fence(op, Phase::kScope);
  }
  if (size() == 1) {
    gatherer_.finish_arrivals();  // Nobody else reads, so the write goes in place.
  }
  {
    const auto end = c10::make_scope_exit([&] { ledger_.end_write(shards); });
    ledger_.begin_write(shards, op, /*in_place=*/scoped || fenced || size() == 1);
    body();
    for (Shard* shard : shards) {
      match_replicas(*shard, op);
    }
  }
  unplanned_.catch_up();
  if (fenced && !scoped) {
    fence("the end of a write", phase);
  }
  for (ShardedStorage* target : targets) {
    gatherer_.refresh(*target);
  }
}

// A model from the meta device starts from these writes, and each row may have its own seed.
void Team::match_replicas(Shard& shard, std::string_view op) {
  if (shard.starting && mesh_.is_replicated()) {
    meet(mesh_.across(), ledger_, op, shard.id, {});
    copy_from_first(mesh_.across(), shard.now.data);
  }
}

void Team::begin_write_in_place(std::span<Shard* const> shards, std::string_view op) {
  const auto held = lock();
  ledger_.begin_write(shards, op, /*in_place=*/true);
}

void Team::end_write(std::span<Shard* const> shards) {
  const auto held = lock();
  ledger_.end_write(shards);
  unplanned_.catch_up();
}

std::vector<bool> Team::fence(std::string_view topic, Phase next, std::vector<bool> flags) {
  const auto held = lock();
  const NoDispatchGuard hidden;
  const Activity meeting("fence at", topic);
  channel_.check();
  refuse_capture(device_, "is at", topic);
  return channel_.or_fail(topic, [&] { return hold_fence(topic, next, std::move(flags)); });
}

std::vector<bool> Team::hold_fence(std::string_view topic, Phase next, std::vector<bool> flags) {
  const std::optional<uint64_t> trace = paused_ ? std::nullopt : gatherer_.end_stretch();
  gatherer_.finish_arrivals();
  const Ledger::Account account = ledger_.open_fence();
  unplanned_.catch_up();
  mesh_.reach_fence(topic);

  const auto callers = std::ssize(flags);
  flags.push_back(account.away_from_home);
  flags.insert(flags.end(), account.held.begin(), account.held.end());
  Ballot all = mesh_.meet(topic, account.digest, {planned_.reach(), trace, std::move(flags)});
  mesh_.pass_fence();
  paused_ ? planned_.pause(all.reach) : planned_.finish(all.reach);
  ledger_.settle({all.flags.begin() + callers + 1, all.flags.end()}, paused_);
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
    gatherer_.set_paused(paused);
    scope_depth_ = paused ? 1 : 0;
    scope_thread_ = paused ? std::this_thread::get_id() : std::thread::id();
    planned_.resume();
  };
  set_paused(true);
  const auto resume = c10::make_scope_exit([&] { set_paused(false); });
  body(fence(topic, Phase::kScope, std::move(flags)));
}

void Team::agree(std::string_view op, size_t count) { meet(channel_, ledger_, op, count, {}); }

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
  }
  ++scope_depth_;
}

void Team::leave_scope(bool completed) {
  const auto held = lock();
  TORCH_CHECK(in_scope(), "lazyshard: rank ", job_rank(),
              " left a collective scope that it had not entered.");
  if (--scope_depth_ == 0) {
    scope_thread_ = std::thread::id();
    if (completed) {
      fence("the end of a step or collective scope", Phase::kForward);
    }
  }
}

void Team::leave(bool failing) {
  if (process_ != fork_depth()) {
    return;
  }
  const auto close = c10::make_scope_exit([&] { mesh_.close(); });
  if (failing) {
    channel_.report(c10::str("rank ", job_rank(),
                             " is exiting with an error. Look for that rank's own message."));
  } else if (mesh_.size() > 1 && !channel_.failed() && is_in_use()) {
    for (Channel* channel : mesh_.channels()) {
      channel->expect_departures();
    }
    const c10::DeviceGuard on_device(device_);  // This may be a new thread.
    fence("the end of the program", Phase::kScope);
  }
}

}  // namespace lazyshard
