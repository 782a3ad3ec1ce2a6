#include "csrc/runtime/tensors.h"

#include "csrc/device/no_dispatch_guard.h"
#include "csrc/tensor/geometry.h"

namespace lazyshard {
namespace {

std::string derived_name(const std::string& name) {
  const std::string prefix = "a tensor computed from ";
  return name.starts_with(prefix) ? name : prefix + name;
}

}  // namespace

at::Tensor plain_copy(const at::Tensor& sharded) {
  const NoDispatchGuard hidden;
  ShardedStorage& storage = *ShardedStorage::of(sharded);
  const at::Tensor view = view_onto(Team::of(storage).copy_of(storage.shard()), sharded);
  return is_whole_view(sharded) ? view : view.clone();
}

at::Tensor local_elements(ShardedStorage& storage) {
  const auto held = Team::of(storage).lock();
  const NoDispatchGuard hidden;
  Shard& shard = storage.shard();
  const c10::InferenceMode countable(false);
  at::Tensor local = alias(span_of(shard.now.data), shard.dtype, shard.now.data);
  if (!shard.edits) {
    shard.edits.emplace(0);
  }
  local.unsafeGetTensorImpl()->set_version_counter(*shard.edits);
  return local;
}

at::Tensor keep_own_part(Team& team, const at::Tensor& plain, std::string name,
                         std::shared_ptr<Counters> counters) {
  at::Tensor dense;
  ShardPtr shard;
  {
    const NoDispatchGuard hidden;
    dense = as_dense(plain);
    const ChunkLayout layout(dense.numel(), team.size());
    at::Tensor mine = part_of(flatten_like(dense, dense), layout, team.rank()).clone();
    shard = std::make_shared<Shard>(std::move(name), layout, std::move(mine), std::move(counters));
  }
  return team.create(std::move(shard), dense.sizes(), dense.strides(), "an assignment");
}

at::Tensor from_local(const at::Tensor& local, const at::Tensor& like, std::string_view op) {
  const ShardedStorage& storage = *ShardedStorage::of(like);
  const Shard& source = storage.shard();
  auto shard =
      std::make_shared<Shard>(derived_name(source.name), source.layout, local, source.counters);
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
  const at::Tensor plain = theirs != nullptr ? plain_copy(value) : value;
  rebind(tensor, keep_own_part(Team::of(storage), plain, name, storage.shard().counters));
}

void unshard_in_place(const at::Tensor& tensor) {
  if (tensor.is_leaf() && ShardedStorage::of(tensor.grad()) != nullptr) {
    rebind(tensor.grad(), plain_copy(tensor.grad()));
  }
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
  if (ShardedStorage::of(state) == nullptr && state.layout() == at::kStrided && state.dim() > 0 &&
      state.sizes() == parameter.sizes() && state.device() == parameter.device()) {
    at::Tensor laid_out;
    {
      const NoDispatchGuard hidden;
      laid_out = flatten_like(state, parameter).as_strided(parameter.sizes(), parameter.strides());
    }
    const Shard& shard = storage->shard();
    rebind(state,
           keep_own_part(Team::of(*storage), laid_out, derived_name(shard.name), shard.counters));
  }
}

}  // namespace lazyshard
