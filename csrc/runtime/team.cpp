#include "csrc/runtime/team.h"

#include <c10/util/ScopeExit.h>
#include <pthread.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "csrc/device/no_dispatch_guard.h"
#include "csrc/transport/agreement.h"
#include "csrc/transport/backend_collectives.h"
#include "csrc/transport/lone_collectives.h"
#include "csrc/transport/meeting.h"
#include "csrc/transport/shared_collectives.h"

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

StorePtr store_for(const GroupPtr& group, c10::Device device) {
  const NoDispatchGuard hidden;
  return group && group->getSize() > 1 ? fresh_store(*group, device) : StorePtr();
}

StorePtr part_of_store(const StorePtr& store, const std::string& name) {
  return c10::make_intrusive<c10d::PrefixStore>(name, store);
}

}  // namespace

Team::Team(const GroupPtr& group, c10::Device device)
    : group_(group),
      store_(store_for(group, device)),
      channel_(store_ ? private_gloo(*group, part_of_store(store_, "channel")) : BackendPtr(),
               group ? timeout_of(*group) : kProcessGroupDefaultTimeout),
      process_(fork_depth()) {
  channel_.listen([this](int source, const Message& message) { handle(source, message); });
}

Team::~Team() { channel_.close(); }

std::unique_lock<std::recursive_mutex> Team::lock() {
  TORCH_CHECK(process_ == fork_depth(), "lazyshard: a process forked from rank ", rank(),
              " used a sharded tensor. Give it a plain copy, from lazyshard.full_tensor(t).");
  return std::unique_lock(mutex_);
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

void Team::pin(ShardedStorage& storage, bool writable) {
  const auto held = lock();
  retired_bytes_ += in_scope() ? storage.shard().chunk_bytes() : 0;
  gatherer_.pin(storage, writable);
}

void Team::pin(CastStorage& cast) {
  const auto held = lock();
  gatherer_.pin(cast);
}

void Team::unpin(LazyStorage& storage, Shard& shard) {
  const std::lock_guard held(mutex_);
  gatherer_.unpin(storage, shard);
}

c10::intrusive_ptr<CastStorage> Team::cast(ShardedStorage& source, c10::ScalarType dtype) {
  const auto held = lock();
  auto cast = c10::make_intrusive<CastStorage>(source, dtype);
  casts_.add(cast);
  return cast;
}

void Team::make_plain(CastStorage& cast) {
  const auto held = lock();
  const NoDispatchGuard hidden;
  if (!cast.is_plain()) {
    const at::Tensor values = allocate_bytes(static_cast<int64_t>(cast.nbytes()), cast.device());
    Shard& shard = cast.source().shard();
    gatherer_.pin(cast);
    copy_bytes(span_of(values).data, {static_cast<std::byte*>(cast.mutable_data()), values.numel()},
               cast.device());
    gatherer_.unpin(cast, shard);
    cast.become_plain(values);
  }
}

at::Tensor Team::copy_of(Shard& shard) {
  const auto held = lock();
  const NoDispatchGuard hidden;
  retired_bytes_ += in_scope() ? shard.chunk_bytes() : 0;
  return gatherer_.copy_of(shard);
}

std::vector<double> Team::norms(std::span<Shard* const> shards, double order) {
  const auto held = lock();
  const NoDispatchGuard hidden;
  std::vector<Shard*> unknown;
  for (Shard* shard : shards) {
    gatherer_.notice_edits(*shard);
    wants_gradient_norms_ = wants_gradient_norms_ || (order == 2 && shard->is_gradient);
    if (order != 2 || !shard->norm) {
      unknown.push_back(shard);
    }
  }
  const std::vector<double> answers =
      unknown.empty() ? std::vector<double>() : unplanned_.norms(unknown, order);
  std::vector<double> norms;
  auto answer = answers.begin();
  for (const Shard* shard : shards) {
    norms.push_back(order == 2 && shard->norm ? *shard->norm : *answer++);
  }
  return norms;
}

at::Tensor Team::create(ShardPtr shard, c10::IntArrayRef sizes, c10::IntArrayRef strides,
                        std::string_view op) {
  const auto held = lock();
  const NoDispatchGuard hidden;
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
  const bool scoped = in_scope();
  std::vector<Shard*> shards;
  for (ShardedStorage* target : targets) {
    shards.push_back(&target->shard());
    for (const auto& cast : casts_.take(target->shard())) {
      make_plain(*cast);
    }
    retired_bytes_ += scoped ? 0 : shards.back()->chunk_bytes();
  }
  const Phase phase = gatherer_.phase();
  const bool fenced = retired_bytes_ > kRetireBudget;
  if (fenced) {
    fence(op, Phase::kScope);
  }
  {
    ledger_.begin_write(shards, op, /*in_place=*/scoped || fenced || size() == 1);
    const auto end = c10::make_scope_exit([&] { ledger_.end_write(shards); });
    body();
  }
  unplanned_.catch_up();
  if (fenced && !scoped) {
    fence("the end of a write", phase);
  }
  for (ShardedStorage* target : targets) {
    gatherer_.refresh(*target);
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
  channel_.check();
  const std::optional<uint64_t> trace = gatherer_.end_stretch();
  const Ledger::Account account = ledger_.open_fence();
  unplanned_.catch_up();
  channel_.set_position(topic, ledger_.epoch());

  const auto callers = std::ssize(flags);
  flags.push_back(account.away_from_home);
  flags.insert(flags.end(), account.held.begin(), account.held.end());
  Ballot all =
      meet(channel_, ledger_, topic, account.digest, {planned_.reach(), trace, std::move(flags)});
  planned_.finish(all.reach);
  ledger_.settle({all.flags.begin() + callers + 1, all.flags.end()});
  if (shared_ && all.flags[callers] && next != Phase::kScope) {
    agree("the return of shards to shared memory", 0);  // Peers read them there without asking.
  }
  if (all.trace) {
    gatherer_.keep_trace();
  }
  drop_unused_models();

  retired_bytes_ = 0;
  ledger_.start_epoch();
  gatherer_.start_stretch(ledger_.epoch(), next);
  unplanned_.catch_up();
  all.flags.resize(callers);
  return std::move(all.flags);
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
      scope_depth_ == 0 || in_scope(), "lazyshard: two threads of rank ", rank(),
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
  TORCH_CHECK(in_scope(), "lazyshard: rank ", rank(),
              " left a collective scope that it had not entered.");
  if (--scope_depth_ == 0) {
    scope_thread_ = std::thread::id();
    if (completed) {
      fence("the end of a step or collective scope", Phase::kForward);
    }
  }
}

Collectives& Team::collectives(c10::Device device, Transport transport) {
  const auto held = lock();
  if (device.is_cpu() && (transport != Transport::kBackend || size() == 1)) {
    return paired_;
  }
  std::unique_ptr<Collectives>& backend = backends_[device.type()];
  if (!backend && size() == 1) {
    backend = std::make_unique<LoneCollectives>();
  } else if (!backend) {
    const GroupPtr group = group_.lock();
    TORCH_CHECK(group, "lazyshard: tensors cannot move to ", device,
                " once their process group is destroyed.");
    const auto communicator = [&](const char* use) {
      return private_backend(*group, device, part_of_store(store_, c10::str(device.type(), use)));
    };
    BackendPtr gathers = communicator("/gathers");
    backend = std::make_unique<BackendCollectives>(std::move(gathers), communicator("/reductions"));
  }
  return *backend;
}

Collectives* Team::shared_collectives(std::string& obstacle) {
  if (!shared_) {
    SharedMemory memory = share_memory(channel_, SharedCollectives::memory_needed(size()));
    obstacle = memory.obstacle;
    if (memory) {
      shared_ = std::make_unique<SharedCollectives>(channel_, std::move(memory));
    }
  }
  return shared_.get();
}

void Team::leave(bool failing) {
  if (process_ != fork_depth()) {
    return;
  }
  const auto close = c10::make_scope_exit([&] { channel_.close(); });
  if (failing) {
    channel_.report(
        c10::str("rank ", rank(), " is exiting with an error. Look for that rank's own message."));
  } else if (size() > 1 && !channel_.failed() && !ledger_.empty()) {
    fence("the end of the program", Phase::kScope);
  }
}

}  // namespace lazyshard
