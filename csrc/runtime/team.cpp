#include "csrc/runtime/team.h"

#include <pthread.h>

#include "csrc/device/no_dispatch_guard.h"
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

bool Team::is_forked() const { return process_ != fork_depth(); }

void Team::check_process() const {
  TORCH_CHECK(!is_forked(), "lazyshard: a process forked from rank ", job_rank(),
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
  TORCH_CHECK(!is_in_signal_handler(), "lazyshard: a signal handler on rank ", job_rank(),
              " ran while that rank waited for the others, so it may only read sharded tensors. "
              "Let it set a flag, and act on that between steps.");
  return std::unique_lock(mutex_);
}

std::unique_lock<TeamLock> Team::lock_to_read() {
  check_process();
  mutex_.lock_to_read();
  if (scope_depth_ > 0 && !in_scope() && !mutex_.is_nested()) {
    await_end_of_scope();
  }
  return {mutex_, std::adopt_lock};
}

// In a scope the owners write in place, so the version that another thread asks for may be gone.
// But a scope whose thread sleeps, or has long written nothing, may be waiting for this very
// thread. Then the read goes ahead, and the stamps make it right or an error.
void Team::await_end_of_scope() {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::seconds kAsleep{1};
  constexpr std::chrono::seconds kIdle{60};
  int64_t writes = -1;
  timespec used{};
  Clock::time_point ran;
  Clock::time_point wrote;
  while (scope_depth_ > 0 && shared_epoch_ != ledger_.epoch() && !is_in_signal_handler()) {
    const timespec before = used;
    clock_gettime(scope_clock_, &used);
    const Clock::time_point now = Clock::now();
    if (std::exchange(writes, ledger_.writes()) != ledger_.writes() || overwriting_) {
      ran = wrote = now;
    } else if (used.tv_sec != before.tv_sec || used.tv_nsec != before.tv_nsec) {
      ran = now;
    }
    if (now - ran > kAsleep || now - wrote > kIdle) {
      shared_epoch_ = ledger_.epoch();
    }
    mutex_.unlock();
    std::this_thread::sleep_for(std::chrono::microseconds(200));
    mutex_.lock_to_read();
  }
}

void Team::handle(int source, const Message& message) {
  if (message.type == Message::Type::kRead || message.type == Message::Type::kNorm) {
    unplanned_.handle(source, message);
  } else if (channel_.failed()) {
    return;
  } else if (message.type == Message::Type::kNudge) {
    planned_.handle_nudge(message);
  } else if (message.type == Message::Type::kEdited) {
    edits_.handle(source, message);
  } else {
    vote_.handle(message);
  }
}

void Team::release(Shard& shard) noexcept {
  if (!is_forked()) {  // After a fork, the ledger's lock may be held by nobody.
    ledger_.release(shard);
  }
}

void Team::pin(LazyStorage& storage, Shard& shard, c10::ScalarType dtype, bool writable) {
  const auto held = lock_to_read();
  if (!storage.is_plain() && (storage.pinned.copy.defined() || !gatherer_.stays_in_place(shard))) {
    refuse_capture(shard.device, "reads", shard.name);
  }
  retired_bytes_ += in_scope() ? shard.chunk_bytes() : 0;
  edits_.look(&shard);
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
  const auto held = is_in_signal_handler() ? lock_to_read() : lock();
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
  edits_.look(&shard);
  return gatherer_.copy_of(shard);
}

std::vector<double> Team::norms(std::span<Shard* const> shards, double order) {
  const auto held = lock_to_read();
  const NoDispatchGuard hidden;
  std::vector<Shard*> unknown;
  std::vector<std::optional<double>> known;
  for (Shard* shard : shards) {
    refuse_capture(shard->device, "takes the norm of", shard->name);
    edits_.look(shard);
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

void Team::verify(std::span<Shard* const> shards) {
  const auto held = lock_to_read();
  const NoDispatchGuard hidden;
  std::vector<Shard*> written;
  std::ranges::copy_if(shards, std::back_inserter(written),
                       [](const Shard* shard) { return !shard->is_settled(); });
  if (!written.empty()) {
    mutex_.while_waiting([&] { unplanned_.norms(written, UnplannedLane::kStampsOnly); });
  }
}

at::Tensor Team::create(ShardPtr shard, c10::IntArrayRef sizes, c10::IntArrayRef strides,
                        std::string_view op, const Operands& operands, size_t item) {
  const auto held = lock();
  const NoDispatchGuard hidden;
  channel_.check();
  refuse_capture(shard->device, "makes", shard->name);
  if (!shard->device.is_cpu()) {
    device_ = shard->device;
  }
  shard->temporary = in_scope();
  ledger_.add(shard, op, operands, item);
  unplanned_.catch_up();
  const c10::ScalarType dtype = shard->dtype;
  return make_lazy_tensor(
      c10::Storage(c10::make_intrusive<ShardedStorage>(shared_from_this(), std::move(shard))),
      dtype, sizes, strides);
}

void Team::write(std::span<ShardedStorage* const> targets, std::string_view op,
                 const Operands& operands, c10::function_ref<void()> body) {
  const auto held = lock();
  const NoDispatchGuard hidden;
  channel_.check();
  if (!targets.empty()) {
    refuse_capture(targets.front()->device(), "writes to", targets.front()->shard().name);
  }
  const bool scoped = in_scope();
  std::vector<Shard*> shards;
  for (ShardedStorage* target : targets) {
    Shard& shard = *shards.emplace_back(&target->shard());
    TORCH_CHECK(!shard.writing, "lazyshard: rank ", job_rank(), " wrote to ", shard.name,
                " while backward() was adding to it. Return that term from the backward, or set "
                ".grad to None before each backward().");
    edits_.look(&shard);
    make_casts_plain(shard);
    retired_bytes_ += scoped ? 0 : shard.chunk_bytes();
  }
  const Phase phase = gatherer_.phase();
  const bool fenced = retired_bytes_ > kRetireBudget;
  if (fenced) {
    fence(op, Phase::kScope);
  }
  if (size() == 1) {
    gatherer_.finish_arrivals();  // Nobody else reads, so the write goes in place.
  }
  std::exception_ptr error;
  try {
    ledger_.begin_write(shards, op, /*in_place=*/scoped || fenced || size() == 1, operands);
    body();
    for (Shard* shard : shards) {
      match_replicas(*shard, op);
    }
  } catch (...) {
    error = std::current_exception();
    ledger_.fail_write(shards);
  }
  end_write(shards);
  if (fenced && !scoped && !channel_.failed()) {
    fence("the end of a write", phase);
  }
  if (error) {
    std::rethrow_exception(error);
  }
  for (ShardedStorage* target : targets) {
    const std::thread::id holder = target->pinned.holder;
    if (scoped && holder != std::thread::id()) {
      written_while_held_.push_back(c10::intrusive_ptr<ShardedStorage>::reclaim_copy(target));
    }
    if (!scoped || holder == std::this_thread::get_id()) {  // In a scope no rank may read alone.
      refresh_held(*target);
    }
  }
}

// Raw pointers into a pinned copy see a write without another pin.
void Team::refresh_held(ShardedStorage& storage) {
  if (storage.pinned.holder != std::thread::id()) {
    const NoDispatchGuard hidden;
    gatherer_.refresh(storage, storage.shard(), storage.shard().dtype);
  }
}

void Team::retire(int64_t bytes) {
  constexpr int64_t kBookkeeping = 1024;
  const auto held = lock();
  retired_bytes_ += bytes + kBookkeeping;
  if (retired_bytes_ > kRetireBudget) {
    fence("an assignment", gatherer_.phase());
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

}  // namespace lazyshard
