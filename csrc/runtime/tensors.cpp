#include "csrc/runtime/tensors.h"

#include "csrc/device/no_dispatch_guard.h"
#include "csrc/runtime/pins.h"
#include "csrc/tensor/filling.h"
#include "csrc/tensor/geometry.h"
#include "csrc/transport/scatter.h"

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
  Team& team = Team::of(like);
  const NoDispatchGuard hidden;
  const at::Tensor mine =
      allocate_elements(layout.length(team.rank()), dense.scalar_type(), dense.device(),
                        like.shard().offloaded && !dense.is_cpu());
  mine.copy_(part_of(flatten_like(dense, dense), layout, team.rank()));
  auto shard =
      std::make_shared<Shard>(std::move(name), layout, mine, dense.device(), like.shard().counters);
  return team.create(std::move(shard), dense.sizes(), dense.strides(), "an assignment");
}

}  // namespace

at::Tensor plain_copy(const at::Tensor& sharded) {
  check_filled(sharded);
  const NoDispatchGuard hidden;
  ShardedStorage& storage = *ShardedStorage::of(sharded);
  const at::Tensor view = view_onto(Team::of(storage).copy_of(storage.shard()), sharded);
  return is_whole_view(sharded) ? view : view.clone();
}

at::Tensor local_elements(const at::Tensor& sharded, bool watched) {
  check_filled(sharded);
  const ShardedStorage& storage = *ShardedStorage::of(sharded);
  Team& team = Team::of(storage);
  const auto held = team.lock();
  const NoDispatchGuard hidden;
  Shard& shard = storage.shard();
  const c10::InferenceMode countable(false);
  at::Tensor local;
  {
    const NoDispatchGuard still_hidden;  // Leaving inference mode brings autograd's keys back.
    local = shaped_as_chunk(alias(span_of(shard.now.data), shard.dtype, shard.now.data),
                            shard.layout, team.rank());
  }
  if (watched) {
    if (!shard.edits) {
      shard.edits.emplace(0);
    }
    local.unsafeGetTensorImpl()->set_version_counter(*shard.edits);
  }
  return local;
}

void overwrite_locally(const at::Tensor& sharded) {
  ShardedStorage* storage = ShardedStorage::of(sharded);
  TORCH_INTERNAL_ASSERT(Team::of(*storage).in_scope());
  storage->shard().starting = false;
  Team::of(*storage).write({&storage, 1}, "a load", [] {});
  note_filled(sharded);
  if (!sharded.is_inference()) {
    sharded.unsafeGetTensorImpl()->bump_version();
  }
}

void write_from_first(const at::Tensor& sharded, const at::Tensor& plain) {
  constexpr std::string_view kOp = "a write of the first rank's values";
  ShardedStorage* storage = ShardedStorage::of(sharded);
  Team& team = Team::of(*storage);
  const auto held = team.lock();
  const NoDispatchGuard hidden;
  const Shard& shard = storage->shard();
  const Scattered whole{team.mesh().is_first() ? flatten_like(plain, sharded) : sharded,
                        shard.layout};
  const at::Tensor mine = scatter_from_first(team.mesh(), {&whole, 1}).front();
  team.write({&storage, 1}, kOp, [&] { shard.now.data.copy_(mine); });
}

at::Tensor from_local(const at::Tensor& local, const at::Tensor& like, std::string_view op) {
  const ShardedStorage& storage = *ShardedStorage::of(like);
  const Shard& source = storage.shard();
  auto shard = std::make_shared<Shard>(derived_name(source.name), source.layout, local,
                                       source.device, source.counters);
  return Team::of(storage).create(std::move(shard), like.sizes(), like.strides(), op);
}

void assign_data(const at::Tensor& tensor, const at::Tensor& value) {
  const ShardedStorage& storage = *ShardedStorage::of(tensor);
  const std::string& name = storage.shard().name;
  TORCH_CHECK(!tensor.requires_grad() || value.is_floating_point() || value.is_complex(),
              "lazyshard: ", name,
              " requires a gradient, so its data must be floating point or complex.");
  const ShardedStorage* theirs = ShardedStorage::of(value);
  if (is_whole_view(value) && &theirs->owner() == &storage.owner()) {
    rebind(tensor, value);
    return;
  }
  TORCH_CHECK(
      value.layout() == at::kStrided && !value.is_nested() && !value.is_meta() &&
          !value.is_quantized() && !value.key_set().has(c10::DispatchKey::Python),
      "lazyshard: ", name,
      " is sharded, so its data must be an ordinary dense tensor. Call lazyshard.unshard first.");
  make_cast_plain(value);
  const NoDispatchGuard hidden;
  const at::Tensor dense = as_dense(theirs != nullptr ? plain_copy(value) : value);
  const ChunkLayout::Split* split = storage.shard().layout.split();
  const int ranks = Team::of(storage).size();
  const ChunkLayout layout = split != nullptr && std::ssize(split->sizes) == dense.dim()
                                 ? ChunkLayout(dense.sizes(), dense.strides(), split->spec, ranks)
                                 : ChunkLayout(dense.numel(), ranks);
  rebind(tensor, keep_own_part(storage, dense, layout, name));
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

void match_state(const at::Tensor& parameter, const at::Tensor& state) {
  const ShardedStorage* storage = ShardedStorage::of(parameter);
  if (storage == nullptr) {
    unshard_in_place(state);
    return;
  }
  // A scalar parameter's state cannot be told from a step count, which must stay whole.
  if (state.layout() != at::kStrided || state.dim() == 0 || state.sizes() != parameter.sizes() ||
      !is_whole_view(parameter)) {
    return;
  }
  const ShardedStorage* own = ShardedStorage::of(state);
  if (own == nullptr ? state.device() == parameter.device() : !own->is_split_like(*storage)) {
    const NoDispatchGuard hidden;
    const at::Tensor plain = own != nullptr ? plain_copy(state) : state;
    const at::Tensor laid_out =
        flatten_like(plain, parameter).as_strided(parameter.sizes(), parameter.strides());
    rebind(state, keep_own_part(*storage, laid_out, storage->shard().layout,
                                derived_name(storage->shard().name)));
  }
}

}  // namespace lazyshard
