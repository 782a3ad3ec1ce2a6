#include "csrc/runtime/initialization.h"

#include <ATen/ops/zeros.h>

#include "csrc/device/no_dispatch_guard.h"
#include "csrc/runtime/origins.h"
#include "csrc/runtime/runtime.h"
#include "csrc/tensor/geometry.h"
#include "csrc/transport/scatter.h"
#include "csrc/util/hash.h"

namespace lazyshard {
namespace {

// The marks of the elements that `tensor` shows. A view of another dtype is given none.
at::Tensor marks_of(const Shard& shard, const at::Tensor& tensor) {
  const at::Tensor& marks = shard.init.written;
  return marks.defined() && tensor.element_size() == shard.itemsize()
             ? marks.as_strided(tensor.sizes(), tensor.strides(), tensor.storage_offset())
             : at::Tensor();
}

}  // namespace

bool needs_init_check(const ShardedStorage& storage) {
  const InitState& init = storage.shard().init;
  return init.uninitialized || init.follows_origin || init.starting;
}

void check_initialized(const at::Tensor& tensor) {
  const ShardedStorage& storage = *ShardedStorage::of(tensor);
  const Shard& shard = storage.shard();
  if (shard.init.uninitialized) {
    const auto held = Runtime::of(storage).lock_to_read();
    const NoDispatchGuard hidden;
    const at::Tensor marks = marks_of(shard, tensor);
    TORCH_CHECK(!shard.init.uninitialized || (marks.defined() && marks.all().item<bool>()),
                "lazyshard: rank ", storage.context().global_rank(), " read ", shard.name,
                shard.init.starting ? ", which was on the meta device and has never been filled"
                                    : ", which a load that failed has not filled",
                shard.init.written.defined() || !shard.init.starting ? " in full" : "",
                ". Initialize it on every rank, with reset_parameters or nn.init, or call "
                "lazyshard.load.");
  }
  if (shard.init.follows_origin) {
    check_origin(storage);
  }
}

void mark_initialized(const at::Tensor& tensor) {
  const ShardedStorage& storage = *ShardedStorage::of(tensor);
  const auto held = Runtime::of(storage).lock_to_write();
  Shard& shard = storage.shard();
  InitState& init = shard.init;
  if (init.uninitialized && !is_whole_view(tensor)) {
    const NoDispatchGuard hidden;
    if (!init.written.defined()) {
      init.written = at::zeros({shard.layout.numel()}, at::kBool);
    }
    if (const at::Tensor marks = marks_of(shard, tensor); marks.defined()) {
      marks.fill_(true);
    }
    if (!init.written.all().item<bool>()) {
      return;
    }
  }
  init.uninitialized = false;
  init.written.reset();
}

bool is_starting(const ShardedStorage& storage) { return storage.shard().init.starting; }

void confirm_start(const ShardedStorage& storage) {
  Runtime& runtime = Runtime::of(storage);
  InitState& init = storage.shard().init;
  if (init.starting && !runtime.fences.in_lockstep()) {
    const auto held = runtime.lock_to_write();
    init.starting = !init.has_run &&
                    runtime.agree_on_write(mix(hash_text("a first fill"), storage.shard().id()),
                                           /*is_patient=*/true);
  }
}

bool is_overruled(const ShardedStorage& storage) {
  return is_starting(storage) && storage.shard().init.overruled;
}

void note_forward(c10::ArrayRef<at::Tensor> parameters) {
  for (const at::Tensor& parameter : parameters) {
    if (const ShardedStorage* storage = source_of(parameter)) {
      storage->shard().init.has_run = !storage->shard().init.uninitialized;
    }
  }
}

// What replaces a starting tensor's values is the first rank's, as after DDP's constructor.
at::Tensor own_part(const ShardedStorage& target, const at::Tensor& flat, const ChunkLayout& layout,
                    OperandHashes& operands, size_t item) {
  Runtime& runtime = Runtime::of(target);
  InitState& init = target.shard().init;
  const int rank = runtime.channel.rank();
  if (runtime.mesh.size() == 1) {
    return part_of(flat, layout, rank);
  }
  if (init.starting && operands.replaces()) {
    const auto held = runtime.lock_to_write();
    const std::string op = "the initialization of " + target.meta().name;
    if (runtime.fences.is_alike(op, fingerprint(flat))) {
      return part_of(flat, layout, rank);
    }
    if (runtime.fences.is_alike(op, static_cast<uint64_t>(init.has_run)) && !init.has_run) {
      init.overruled = true;
      const Scattered whole{flat, layout};
      return scatter_from_first(runtime.mesh, {&whole, 1}).front().to(flat.device());
    }
  }
  operands.add(item, flat);
  return part_of(flat, layout, rank);
}

}  // namespace lazyshard
