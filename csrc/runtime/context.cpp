#include "csrc/runtime/context.h"

#include <ATen/OpMathType.h>

#include <bit>

#include "csrc/compat/autograd.h"
#include "csrc/control/agreement.h"
#include "csrc/device/no_dispatch_guard.h"
#include "csrc/runtime/norms.h"
#include "csrc/runtime/runtime.h"
#include "csrc/transport/scatter.h"
#include "csrc/util/hash.h"

namespace lazyshard {
namespace {

// A model from the meta device starts from its first writes, and each row may have its own seed.
void match_replicas(Runtime& runtime, const Shard& shard, std::string_view op) {
  if (shard.init.starting && runtime.mesh.is_replicated()) {
    vote(runtime.mesh.replicate_dim(), runtime.store, op, shard.id());
    copy_from_first(runtime.mesh.replicate_dim(), shard.data());
  }
}

double all_reduce_statistic(Channel& channel, const Shard& shard, Reduction reduction) {
  const at::Tensor& part = shard.data();
  const bool sums = reduction == Reduction::kSum || reduction == Reduction::kMean;
  const double sign = reduction == Reduction::kMin ? -1 : 1;  // A minimum is a maximum, negated.
  std::array value{sums ? 0.0 : -INFINITY};
  if (sums) {
    value[0] = part.sum(at::toOpMathType(shard.dtype)).item<double>();
  } else if (part.numel() > 0) {
    value[0] = sign * (sign > 0 ? part.max() : part.min()).item<double>();
  }
  const auto combine = [&](double a, double b) {
    return sums || std::isnan(a) || std::isnan(b) ? a + b : std::max(a, b);
  };
  all_reduce<double>(channel, value, combine, "for the parts of a reduction");
  return reduction == Reduction::kMean ? value[0] / static_cast<double>(shard.layout.numel())
                                       : sign * value[0];
}

// See AverageState.
void check_not_being_summed(Runtime& runtime, const Shard& shard, std::string_view verb) {
  using Sum = AverageState::Sum;
  const Sum sum = shard.average.sum;
  const auto is_backward = [&] {
    return !is_in_signal_handler() &&
           (compat::is_inside_backward() || runtime.mesh.order().is_fence_thread());
  };
  TORCH_CHECK(sum == Sum::kNone || (sum == Sum::kOpen && is_backward()), "lazyshard: rank ",
              runtime.channel.global_rank(), " ", verb, " ", shard.name,
              " while backward() was adding to it. Do that once backward() has returned, or set "
              ".grad to None before each backward().");
}

}  // namespace

ShardingContext::ShardingContext(const Groups& groups, c10::Device device)
    : runtime_(std::make_unique<Runtime>(groups, device)) {}

ShardingContext::~ShardingContext() = default;

int ShardingContext::rank() const { return runtime_->channel.rank(); }

int ShardingContext::size() const { return runtime_->channel.size(); }

int ShardingContext::global_rank() const { return runtime_->channel.global_rank(); }

bool ShardingContext::in_scope() const { return runtime_->fences.in_scope(); }

bool ShardingContext::in_lockstep() const { return runtime_->fences.in_lockstep(); }

void ShardingContext::pin(PinnableStorage& storage, ShardedStorage& source, c10::ScalarType dtype,
                          bool writable) {
  const auto held = runtime_->lock_to_read();
  Shard& shard = source.shard();
  if (!runtime_->pins.keeps_address(storage, shard)) {
    runtime_->refuse_capture(shard.device, "reads", shard.name);
  }
  check_not_being_summed(*runtime_, shard, "read");
  runtime_->fences.count_read(shard);
  runtime_->edits.look(&shard);
  runtime_->pins.pin(storage, shard, dtype, writable);
}

void ShardingContext::unpin(PinnableStorage& storage, ShardedStorage& source) {
  runtime_->lock.lock_to_read();
  const std::lock_guard held(runtime_->lock, std::adopt_lock);
  runtime_->pins.unpin(storage, source.shard());
}

c10::intrusive_ptr<CastStorage> ShardingContext::cast(ShardedStorage& source, c10::ScalarType dtype,
                                                      bool follows) {
  const auto held = runtime_->lock_to_read();
  auto cast = c10::make_intrusive<CastStorage>(source, dtype, follows);
  if (!follows) {
    runtime_->casts.add(cast);
  }
  return cast;
}

void ShardingContext::make_plain(CastStorage& cast) {
  const auto held = is_in_signal_handler() ? runtime_->lock_to_read() : runtime_->lock_to_write();
  runtime_->casts.make_plain(cast);
}

at::Tensor ShardingContext::copy_of(ShardedStorage& storage) {
  const auto held = runtime_->lock_to_read();
  const NoDispatchGuard hidden;
  Shard& shard = storage.shard();
  if (!runtime_->pins.stays_in_place(shard)) {
    runtime_->refuse_capture(shard.device, "reads", shard.name);
  }
  check_not_being_summed(*runtime_, shard, "read");
  runtime_->fences.count_read(shard);
  runtime_->edits.look(&shard);
  at::Tensor copy = runtime_->pins.copy_of(shard);
  if (size() == 1 && runtime_->mesh.is_replicated() && !is_capturing(shard.device)) {
    // Nobody is asked for it, but the last step may yet wait for the other rows' gradients.
    runtime_->channel.await_on_host(mark_stream(shard.device), "for its device", Fault::kLoss);
    confirm_reads(/*had_failed=*/true);
  }
  return copy;
}

bool ShardingContext::may_read_rows(ShardedStorage& storage) {
  const auto held = runtime_->lock_to_read();
  return !runtime_->epoch.writes_in_place() && !has_failed() &&
         runtime_->pins.may_read_rows(storage.shard());
}

at::Tensor ShardingContext::read_rows(ShardedStorage& storage, c10::ArrayRef<ElementRange> ranges,
                                      c10::ScalarType dtype) {
  const auto held = runtime_->lock_to_read();
  const NoDispatchGuard hidden;
  Shard& shard = storage.shard();
  runtime_->refuse_capture(shard.device, "reads", shard.name);
  check_not_being_summed(*runtime_, shard, "read");
  runtime_->fences.count_read(shard);
  runtime_->edits.look(&shard);
  const bool may = !runtime_->epoch.writes_in_place() && runtime_->pins.may_read_rows(shard);
  return may ? runtime_->pins.read_rows(shard, ranges, dtype) : at::Tensor();
}

bool ShardingContext::has_failed() const { return runtime_->watchdog.failed(); }

void ShardingContext::confirm_reads(bool had_failed) const {
  if (size() > 1 || runtime_->watchdog.has_cut_collective()) {
    runtime_->watchdog.confirm(had_failed ? kReadable : Fault::kNone);
  }
}

std::vector<Statistic> ShardingContext::norms(Storages storages, double order) {
  const auto held = runtime_->lock_to_read();
  const NoDispatchGuard hidden;
  std::vector<Shard*> shards;
  for (const ShardedStorage* storage : storages) {
    Shard& shard = *shards.emplace_back(&storage->shard());
    runtime_->refuse_capture(shard.device, "takes the norm of", shard.name);
    check_not_being_summed(*runtime_, shard, "read");
    runtime_->edits.look(&shard);
    if (order == 2 && shard.average.is_gradient) {
      runtime_->wants_gradient_norms = true;
    }
  }
  return read_norms(*runtime_, shards, order);
}

void ShardingContext::verify(Storages storages) {
  const auto held = runtime_->lock_to_read();
  const NoDispatchGuard hidden;
  std::vector<Shard*> written;
  for (const ShardedStorage* storage : storages) {
    if (!storage->shard().is_settled()) {
      written.push_back(&storage->shard());
    }
  }
  runtime_->gathers.request_norms(written, ReadRequest::kVersionsOnly);
}

// Gathered data is recorded on the streams that read it anyway, so this concerns the shard.
void ShardingContext::record_stream(ShardedStorage& storage, c10::Stream stream) {
  if (!storage.meta().offloaded) {
    const auto held = runtime_->lock_to_write();
    const NoDispatchGuard hidden;
    if (const Shard& shard = storage.shard(); !(shard.is_at_home() && Unit::is_pulled(shard))) {
      shard.data().record_stream(stream);
    }
  }
}

bool ShardingContext::agrees_on(Storages storages, std::string_view op, OperandHashes& operands,
                                bool scales) {
  Runtime& runtime = *runtime_;
  const auto held = runtime.lock_to_write();
  const NoDispatchGuard hidden;
  uint64_t subject = hash_text(op);
  bool is_first_fill = operands.replaces();
  for (const ShardedStorage* storage : storages) {
    const Shard& shard = storage->shard();
    if (shard.average.sum != AverageState::Sum::kNone || runtime.privates.is_borrowed(shard)) {
      return false;
    }
    scales = scales && shard.average.is_common;
    is_first_fill = is_first_fill && shard.init.starting;
    subject = mix(subject, storage->value_hash());
  }
  if (scales || is_first_fill || in_lockstep() || runtime.mesh.size() == 1) {
    return true;
  }
  const ShardMeta& first = storages.front()->meta();
  runtime.refuse_capture(first.device, "writes to", first.name);
  return runtime.agree_on_write(mix(subject, operands.digest()));
}

void ShardingContext::write_privately(ShardedStorage& target, at::Tensor value, bool was_offered) {
  Runtime& runtime = *runtime_;
  const auto held = runtime.lock_to_write();
  const NoDispatchGuard hidden;
  Shard& shard = target.shard();
  runtime.watchdog.check();
  runtime.refuse_capture(shard.device, "writes to", shard.name);
  check_not_being_summed(runtime, shard, "wrote to");
  runtime.edits.look(&shard);
  runtime.casts.make_plain(shard);
  shard.init.note_write();
  shard.init.starting = false;
  if (!was_offered && value.defined()) {
    runtime.mesh.write_offers().pass_over();
  }
  runtime.privates.set(target.shared_shard(), std::move(value));
  runtime.pins.after_write(target, /*in_scope=*/false);
}

void ShardingContext::share_zeros(ShardedStorage* target) {
  constexpr std::string_view kOp = "zero_grad";
  OperandHashes none;
  if (!in_lockstep() && runtime_->privates.is_zeroed(target->shard()) &&
      agrees_on({&target, 1}, kOp, none)) {
    write({&target, 1}, kOp, none, [&] { target->local_data().zero_(); });
    end_privacy(*target);
  }
}

void ShardingContext::end_privacy(ShardedStorage& target) {
  if (target.is_private()) {
    const auto held = runtime_->lock_to_write();
    const NoDispatchGuard hidden;
    runtime_->privates.end(target.shard());
    runtime_->pins.after_write(target, in_scope());
  }
}

void ShardingContext::count_temporaries(int64_t bytes) {
  if (!in_lockstep()) {
    runtime_->fences.retire(bytes);
  }
}

at::Tensor ShardingContext::create(ShardPtr shard, c10::IntArrayRef sizes, c10::IntArrayRef strides,
                                   std::string_view op, const OperandHashes& operands,
                                   size_t item) {
  const auto held = runtime_->lock_to_write();
  const NoDispatchGuard hidden;
  runtime_->watchdog.check();
  runtime_->refuse_capture(shard->device, "makes", shard->name);
  if (!shard->device.is_cpu()) {
    runtime_->accelerator = shard->device;
    runtime_->server.expect_shards_on(shard->device);
  }
  runtime_->store.add(shard, /*temporary=*/in_lockstep(), op, operands, item);
  runtime_->mesh.offers().count_progress();
  runtime_->server.catch_up();
  const c10::ScalarType dtype = shard->dtype;
  return make_lazy_tensor(
      c10::Storage(c10::make_intrusive<ShardedStorage>(shared_from_this(), std::move(shard))),
      dtype, sizes, strides);
}

void ShardingContext::write(Storages targets, std::string_view op, const OperandHashes& operands,
                            c10::function_ref<void()> body) {
  Runtime& runtime = *runtime_;
  const auto held = runtime.lock_to_write();
  const NoDispatchGuard hidden;
  runtime.watchdog.check();
  if (!targets.empty()) {
    runtime.refuse_capture(targets.front()->device(), "writes to", targets.front()->meta().name);
  }
  const bool scoped = in_scope();
  std::vector<StoredShard*> shards;
  for (const ShardedStorage* target : targets) {
    Shard& shard = target->shard();
    check_not_being_summed(runtime, shard, "wrote to");
    runtime.edits.look(&shard);
    runtime.casts.make_plain(shard);
    runtime.fences.count_retired(in_lockstep() ? 0 : shard.chunk_bytes());
    shard.init.note_write();
    shards.push_back(&shard);
  }
  const Phase phase = runtime.epoch.phase;
  const bool fenced = runtime.fences.has_retired_too_much();
  if (fenced) {
    runtime.fences.fence(op, Phase::kScope);
  }
  if (size() == 1) {
    runtime.gathers.await_all();  // Nobody else reads, so the write goes in place.
  }
  std::ranges::for_each(runtime.transports.all(), &Transport::note_writer);
  runtime.mesh.offers().count_progress();  // Its next read may wait for the others to write too.
  std::exception_ptr error;
  try {
    runtime.store.begin_write(shards, op, /*in_place=*/scoped || fenced || size() == 1, operands);
    body();
    for (const ShardedStorage* target : targets) {
      if (operands.replaces() || in_lockstep()) {
        match_replicas(runtime, target->shard(), op);
      }
    }
  } catch (...) {
    error = std::current_exception();
    runtime.store.fail_write(shards);
  }
  runtime.end_write(shards);
  if (fenced && !scoped && !runtime.watchdog.failed()) {
    runtime.fences.fence("the end of a write", phase);
  }
  if (error) {
    std::rethrow_exception(error);
  }
  for (ShardedStorage* target : targets) {
    runtime.pins.after_write(*target, scoped);
  }
}

std::vector<Statistic> ShardingContext::reduce(std::string_view op, Storages storages,
                                               Reduction reduction, double order) {
  const auto held = runtime_->lock_to_write();
  std::vector<StoredShard*> shards;
  uint64_t which = 0;
  for (const ShardedStorage* storage : storages) {
    which = mix(which, shards.emplace_back(&storage->shard())->id());
  }
  runtime_->fences.agree(c10::str(op, " of ", shards[0]->name),
                         mix(which, std::bit_cast<uint64_t>(order)));
  if (reduction == Reduction::kNorm) {
    return reduce_norms(*runtime_, shards, order);
  }
  return {{all_reduce_statistic(runtime_->channel, storages[0]->shard(), reduction)}};
}

float ShardingContext::max_over_ranks(std::string_view op, float value) {
  const auto held = runtime_->lock_to_write();
  runtime_->fences.agree(op, 1);
  all_reduce<float>(
      runtime_->channel, {&value, 1}, [](float a, float b) { return std::max(a, b); },
      "for the other ranks' overflow checks");
  return value;
}

}  // namespace lazyshard
