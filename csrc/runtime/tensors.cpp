#include "csrc/runtime/tensors.h"

#include <c10/util/ScopeExit.h>

#include <bit>

#include "csrc/device/no_dispatch_guard.h"
#include "csrc/runtime/initialization.h"
#include "csrc/runtime/origins.h"
#include "csrc/runtime/pin.h"
#include "csrc/runtime/runtime.h"
#include "csrc/runtime/scopes.h"
#include "csrc/tensor/geometry.h"
#include "csrc/transport/scatter.h"
#include "csrc/util/hash.h"

namespace lazyshard {
namespace {

std::string derived_name(const std::string& name) {
  const std::string prefix = "a tensor computed from ";
  return name.starts_with(prefix) ? name : prefix + name;
}

// A sharded tensor that is stored as `like` is, of which each rank keeps its part of its own
// `dense`. A write.
at::Tensor keep_own_part(const ShardedStorage& like, const at::Tensor& dense,
                         const ChunkLayout& layout, std::string name) {
  ShardingContext& context = like.context();
  const NoDispatchGuard hidden;
  const at::Tensor mine =
      allocate_elements(layout.length(context.rank()), dense.scalar_type(), dense.device(),
                        like.shard().offloaded && !dense.is_cpu());
  OperandHashes operands;
  operands.replace();
  mine.copy_(own_part(like, flatten_like(dense, dense), layout, operands));
  auto shard =
      std::make_shared<Shard>(std::move(name), layout, mine, dense.device(), like.shard().counters);
  return context.create(std::move(shard), dense.sizes(), dense.strides(), "an assignment",
                        operands);
}

// Whether every rank is about to give `storage`, or state of its own, the value of `dense`.
bool agrees_on_value(ShardedStorage* storage, std::string_view op, const at::Tensor& dense,
                     bool replaces) {
  if (storage->context().in_lockstep()) {
    return !Runtime::of(*storage).privates.is_borrowed(storage->shard());
  }
  OperandHashes operands;
  if (replaces) {
    operands.replace();
  }
  operands.add(0, dense);
  operands.add(0, hash_text(c10::str(dense.strides())));
  return storage->context().agrees_on({&storage, 1}, op, operands);
}

// The same for its shape, dtype and kind of device. The values are compared later.
bool agrees_on_form(ShardedStorage* storage, const at::Tensor& dense) {
  OperandHashes operands;
  operands.replace();
  operands.add(0, hash_text(c10::str(dense.sizes(), dense.scalar_type(), dense.device().type())));
  return storage->context().agrees_on({&storage, 1}, "a change of form", operands);
}

// A new shard needs every rank, so it is the old aliases that leave, with the old value.
void assign_privately(const at::Tensor& tensor, const at::Tensor& dense) {
  ShardedStorage* storage = ShardedStorage::of(tensor);
  ShardingContext& context = storage->context();
  const auto held = context.runtime().lock_to_write();
  at::Tensor value = flatten_like(dense, tensor).clone();
  context.runtime().casts.make_plain(storage->shard());
  if (tensor.storage().use_count() > 1) {
    rebind(tensor, make_lazy_tensor(storage->leave_behind(context.copy_of(*storage)),
                                    tensor.scalar_type(), tensor.sizes(), tensor.strides()));
    storage = ShardedStorage::of(tensor);
  }
  if (context.runtime().privates.is_borrowed(storage->shard())) {
    context.runtime().privates.forget(storage->shard());
  }
  context.write_privately(*storage, std::move(value), /*was_offered=*/true);
  mark_initialized(tensor);
}

std::vector<ShardingContext*> contexts_of(c10::ArrayRef<at::Tensor> sharded) {
  std::vector<ShardingContext*> contexts;
  for (const at::Tensor& tensor : sharded) {
    ShardingContext* context = &ShardedStorage::of(tensor)->context();
    if (std::ranges::find(contexts, context) == contexts.end()) {
      contexts.push_back(context);
    }
  }
  return contexts;
}

}  // namespace

at::Tensor plain_copy(const at::Tensor& sharded) {
  check_initialized(sharded);
  const NoDispatchGuard hidden;
  ShardedStorage& storage = *ShardedStorage::of(sharded);
  const at::Tensor view = view_onto(storage.context().copy_of(storage), sharded);
  return is_whole_view(sharded) ? view : view.clone();
}

at::Tensor whole_copy(const at::Tensor& tensor) {
  return ShardedStorage::of(tensor) != nullptr ? plain_copy(tensor) : tensor.detach().clone();
}

at::Tensor local_elements(const at::Tensor& sharded, bool watched) {
  const ShardedStorage& storage = *ShardedStorage::of(sharded);
  ShardingContext& context = storage.context();
  const auto held = context.runtime().lock_to_write();
  const NoDispatchGuard hidden;
  Shard& shard = storage.shard();
  const c10::InferenceMode countable(false);
  std::shared_ptr<void> loan;
  at::Tensor local;
  {
    const NoDispatchGuard still_hidden;  // Leaving inference mode brings autograd's keys back.
    if (watched && Unit::is_pulled(shard) && !shard.is_being_written()) {
      loan = context.runtime().store.lend(shard);
    }
    local = shaped_as_chunk(alias(span_of(shard.data()), shard.dtype, shard.data()), shard.layout,
                            context.rank());
  }
  if (watched) {
    const NoDispatchGuard still_hidden;
    local.unsafeGetTensorImpl()->set_version_counter(c10::VariableVersion(0));
    context.runtime().edits.watch(storage.shared_shard(), local, std::move(loan));
    context.runtime().prefetcher.stop_anticipating(shard);
  }
  if (!shard.device.is_cpu()) {  // A step may have run on gradients that a failure left stale.
    context.confirm_reads(/*had_failed=*/true);
  }
  return local;
}

at::Tensor checked_local_shard(const at::Tensor& tensor) {
  const ShardedStorage& storage = sharded_storage(tensor, "local_shard");
  TORCH_CHECK_VALUE(is_whole_view(tensor),
                    "lazyshard: local_shard takes a whole sharded tensor, not a partial view of ",
                    storage.meta().name, ".");
  check_initialized(tensor);
  if (storage.is_private()) {  // Perhaps only since the last fence, with one value on all ranks.
    const NoDispatchGuard hidden;
    ShardedStorage* target = ShardedStorage::of(tensor);
    ShardingContext& context = storage.context();
    const at::Tensor value = context.copy_of(*target);
    TORCH_CHECK(
        !context.in_lockstep() && agrees_on_value(target, "local_shard", value, /*replaces=*/false),
        "lazyshard: rank ", context.global_rank(), " holds a value of its own of ",
        storage.meta().name,
        ", so that tensor has no shards for now. Use the tensor itself, or broadcast it first.");
    context.write({&target, 1}, "local_shard", OperandHashes(), [&] {
      storage.local_data().copy_(part_of(value, storage.meta().layout, context.rank()));
    });
    context.end_privacy(*target);
  }
  return local_elements(tensor, /*watched=*/true);
}

void verify_all(c10::ArrayRef<at::Tensor> sharded) {
  std::unordered_map<ShardingContext*, std::vector<ShardedStorage*>> by_context;
  for (const at::Tensor& tensor : sharded) {
    ShardedStorage& storage = sharded_storage(tensor, "a save");
    by_context[&storage.context()].push_back(&storage);
  }
  for (const auto& [context, storages] : by_context) {
    context->verify(storages);
  }
}

void refuse_private(c10::ArrayRef<at::Tensor> sharded, int64_t ranks, const std::string& function) {
  for (ShardingContext* context : contexts_of(sharded)) {
    if (context->runtime().mesh.size() > ranks) {
      continue;
    }
    const auto held = context->runtime().lock_to_write();
    context->runtime().fences.check_in(function);
    for (const at::Tensor& tensor : sharded) {
      const ShardedStorage& storage = *ShardedStorage::of(tensor);
      TORCH_CHECK(&storage.context() != context || !storage.is_private(), "lazyshard: rank ",
                  context->global_rank(), " holds a value of its own of ", storage.meta().name,
                  ", and ", function,
                  " needs one that all ranks share. Broadcast or all-reduce it "
                  "first, or let each rank keep its own with torch.save.");
    }
  }
}

void take_first_values(c10::ArrayRef<at::Tensor> sharded) {
  enter_scope(kLoadTopic, sharded);
  run_then_close(
      [&] {
        for (const at::Tensor& tensor : sharded) {
          if (is_whole_view(tensor) && ShardedStorage::of(tensor)->is_private()) {
            write_from_first(tensor, plain_copy(tensor));
          }
        }
      },
      leave_scope);
}

void borrow_buffer(const at::Tensor& sharded, const at::Tensor& buffer) {
  const ShardedStorage& storage = sharded_storage(sharded, "shard");
  const auto held = Runtime::of(storage).lock_to_write();
  const NoDispatchGuard hidden;
  buffer.copy_(plain_copy(sharded));
  Runtime::of(storage).privates.borrow(storage.shared_shard(), flatten_like(buffer, sharded));
}

std::optional<int64_t> hash_of_values(c10::ArrayRef<at::Tensor> tensors) {
  uint64_t hash = 0;
  for (const at::Tensor& tensor : tensors) {
    if (!is_whole_view(tensor) || ShardedStorage::of(tensor)->is_private() ||
        !ShardedStorage::of(tensor)->shard().average.is_common ||
        !ShardedStorage::of(tensor)->is_stored_with(*ShardedStorage::of(tensors.front()))) {
      return std::nullopt;
    }
    hash = mix(hash, ShardedStorage::of(tensor)->value_hash());
  }
  return static_cast<int64_t>(hash);
}

void begin_overwrite(c10::ArrayRef<at::Tensor> sharded, c10::ArrayRef<double> numbers,
                     c10::ArrayRef<at::Tensor> plain) {
  const NoDispatchGuard hidden;
  OperandHashes operands;
  for (const double number : numbers) {
    operands.add_to_all(std::bit_cast<uint64_t>(number));
  }
  for (const at::Tensor& tensor : plain) {
    operands.add_to_all(tensor);
  }
  for (const at::Tensor& tensor : sharded) {
    ShardedStorage* storage = ShardedStorage::of(tensor);
    ShardingContext& context = storage->context();
    TORCH_INTERNAL_ASSERT(context.in_scope());
    context.runtime().fences.begin_overwriting();
    const bool starting = storage->shard().init.starting.exchange(false);
    context.write({&storage, 1}, "a load or a compiled step", operands, [] {});
    operands.keep_to_host();
    storage->shard().init.starting = starting;
    if (!tensor.is_inference()) {
      tensor.unsafeGetTensorImpl()->bump_version();
    }
  }
}

std::vector<bool> end_overwrite(c10::ArrayRef<at::Tensor> sharded, std::vector<bool> changed,
                                bool completed) {
  changed.push_back(!completed);
  const auto apply = c10::make_scope_exit([&] {
    for (size_t index = 0; index < sharded.size(); ++index) {
      if (const ShardedStorage& storage = *ShardedStorage::of(sharded[index]); changed[index]) {
        const std::lock_guard held(Runtime::of(storage).lock);
        InitState& init = storage.shard().init;
        init.uninitialized = changed.back();
        init.starting = false;
        init.written.reset();
      }
    }
  });
  for (ShardingContext* context : contexts_of(sharded)) {
    changed = context->runtime().fences.fence("the end of a load", Phase::kScope, changed);
  }
  for (size_t index = 0; index < sharded.size(); ++index) {
    if (ShardedStorage& storage = *ShardedStorage::of(sharded[index]); changed[index]) {
      storage.context().end_privacy(storage);
    }
  }
  return {changed.begin(), changed.end()};
}

void write_from_first(const at::Tensor& sharded, const at::Tensor& plain) {
  constexpr std::string_view kOp = "a write of the first rank's values";
  ShardedStorage* storage = ShardedStorage::of(sharded);
  ShardingContext& context = storage->context();
  const auto held = context.runtime().lock_to_write();
  const NoDispatchGuard hidden;
  const Shard& shard = storage->shard();
  const Scattered whole{context.runtime().mesh.is_first() ? flatten_like(plain, sharded) : sharded,
                        shard.layout};
  const at::Tensor mine = scatter_from_first(context.runtime().mesh, {&whole, 1}).front();
  context.write({&storage, 1}, kOp, OperandHashes(), [&] { shard.data().copy_(mine); });
  context.end_privacy(*storage);
}

at::Tensor from_local(const at::Tensor& local, const at::Tensor& like, std::string_view op,
                      const OperandHashes& operands, size_t item) {
  const ShardedStorage& storage = *ShardedStorage::of(like);
  const Shard& source = storage.shard();
  auto shard = std::make_shared<Shard>(derived_name(source.name), source.layout, local,
                                       source.device, source.counters);
  return storage.context().create(std::move(shard), like.sizes(), like.strides(), op, operands,
                                  item);
}

bool assign_data(const at::Tensor& tensor, const at::Tensor& value) {
  const ShardedStorage& storage = sharded_storage(tensor, "assigning to .data");
  const std::string& name = storage.shard().name;
  TORCH_CHECK(!tensor.requires_grad() || value.is_floating_point() || value.is_complex(),
              "lazyshard: ", name,
              " requires a gradient, so its data must be floating point or complex.");
  const ShardedStorage* theirs = ShardedStorage::of(value);
  if (is_whole_view(value) && &theirs->context() == &storage.context()) {
    rebind(tensor, value);
    return true;
  }
  TORCH_CHECK(
      is_ordinary(value) && !value.is_meta(), "lazyshard: ", name,
      " is sharded, so its data must be an ordinary dense tensor. Call lazyshard.unshard first.");
  make_cast_plain(value);
  const NoDispatchGuard hidden;
  const at::Tensor dense = as_dense(theirs != nullptr ? plain_copy(value) : value);
  confirm_start(storage);
  const bool keeps_form = is_whole_view(tensor) && dense.sizes() == tensor.sizes() &&
                          dense.dtype() == tensor.dtype() && dense.device() == tensor.device();
  if (keeps_form &&
      !agrees_on_value(ShardedStorage::of(tensor), "an assignment", dense, /*replaces=*/true)) {
    assign_privately(tensor, dense);
    if (dense.is_same(value)) {
      note_origin(*ShardedStorage::of(tensor), value);
    }
    return true;
  }
  if (!keeps_form && !agrees_on_form(ShardedStorage::of(tensor), dense)) {
    rebind(tensor, dense);
    return false;
  }
  const ChunkLayout::Split* split = storage.shard().layout.split();
  const int ranks = storage.context().size();
  const ChunkLayout layout = split != nullptr && std::ssize(split->sizes) == dense.dim()
                                 ? ChunkLayout(dense.sizes(), dense.strides(), split->spec, ranks)
                                 : ChunkLayout(dense.numel(), ranks);
  const auto context = storage.context().shared_from_this();
  const int64_t replaced = storage.shard().chunk_bytes();
  const at::Tensor sharded = keep_own_part(storage, dense, layout, name);
  ShardedStorage::of(sharded)->shard().gather.param_dtype = storage.shard().gather.param_dtype;
  InitState& init = ShardedStorage::of(sharded)->shard().init;
  init.starting = storage.shard().init.starting.load();
  init.has_run = storage.shard().init.has_run.load();
  init.overruled = storage.shard().init.overruled.load();
  if (dense.is_same(value)) {
    note_origin(*ShardedStorage::of(sharded), value);
  }
  rebind(tensor, sharded);
  context->runtime().fences.retire(replaced);
  return true;
}

void unshard_gradient(const at::Tensor& tensor) {
  if (tensor.is_leaf() && ShardedStorage::of(tensor.grad()) != nullptr) {
    rebind(tensor.grad(), plain_copy(tensor.grad()));
  }
}

void unshard_in_place(const at::Tensor& tensor) {
  unshard_gradient(tensor);
  if (ShardedStorage::of(tensor) != nullptr) {
    rebind(tensor, plain_copy(tensor));
  }
}

bool match_state(const at::Tensor& parameter, const at::Tensor& state) {
  ShardedStorage* storage = ShardedStorage::of(parameter);
  // A scalar parameter's state cannot be told from a step count, which must stay whole.
  if (!is_ordinary(state) || state.dim() == 0 || state.sizes() != parameter.sizes() ||
      !is_whole_view(parameter) || storage->is_private()) {
    return true;
  }
  const ShardedStorage* own = ShardedStorage::of(state);
  if (own == nullptr && state.storage().nbytes() > state.nbytes() &&
      state.storage().use_count() > 1) {
    return true;  // The optimizer may work on the buffer that it is part of.
  }
  if (own == nullptr ? state.device() == parameter.device() : !own->is_split_like(*storage)) {
    const NoDispatchGuard hidden;
    const at::Tensor plain = own != nullptr ? plain_copy(state) : state;
    const at::Tensor laid_out =
        flatten_like(plain, parameter).as_strided(parameter.sizes(), parameter.strides());
    if (!agrees_on_value(storage, "the sharding of state", laid_out, /*replaces=*/false)) {
      return false;
    }
    rebind(state, keep_own_part(*storage, laid_out, storage->shard().layout,
                                derived_name(storage->shard().name)));
  }
  return true;
}

void shard_beside(const at::Tensor& parameter, const at::Tensor& state) {
  ShardedStorage* storage = ShardedStorage::of(parameter);
  if (storage == nullptr || storage->is_private() || !storage->context().in_scope() ||
      !is_ordinary(state) || source_of(state) != nullptr || !state.is_contiguous() ||
      state.device() != parameter.device() || state.storage().nbytes() > state.nbytes()) {
    return;
  }
  const NoDispatchGuard hidden;
  if (agrees_on_value(storage, "the sharding of state", state, /*replaces=*/false)) {
    const ChunkLayout layout(state.numel(), storage->context().size());
    rebind(state, keep_own_part(*storage, state, layout, derived_name(storage->shard().name)));
  }
}

}  // namespace lazyshard
