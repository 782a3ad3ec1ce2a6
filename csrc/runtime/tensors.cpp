#include "csrc/runtime/tensors.h"

#include <c10/util/ScopeExit.h>

#include <bit>

#include "csrc/device/no_dispatch_guard.h"
#include "csrc/runtime/pins.h"
#include "csrc/tensor/filling.h"
#include "csrc/tensor/geometry.h"
#include "csrc/tensor/origins.h"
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
  Operands operands;
  operands.replace();
  mine.copy_(own_part(like, flatten_like(dense, dense), layout, operands));
  auto shard =
      std::make_shared<Shard>(std::move(name), layout, mine, dense.device(), like.shard().counters);
  return team.create(std::move(shard), dense.sizes(), dense.strides(), "an assignment", operands);
}

}  // namespace

// A model from the meta device is initialized under any seeds, or on one rank with placeholders on
// the others. So until it first runs, what replaces its values is the first rank's, as it would be
// after DDP's constructor.
at::Tensor own_part(const ShardedStorage& target, const at::Tensor& flat, const ChunkLayout& layout,
                    Operands& operands, size_t item) {
  Team& team = Team::of(target);
  Shard& shard = target.shard();
  if (team.mesh().size() > 1 && shard.starting && operands.replaces()) {
    const auto held = team.lock();
    const std::string op = "the initialization of " + shard.name;
    if (team.is_alike(op, fingerprint(flat))) {
      return part_of(flat, layout, team.rank());
    }
    if (team.is_alike(op, static_cast<uint64_t>(shard.has_run)) && !shard.has_run) {
      shard.overruled = true;
      const Scattered whole{flat, layout};
      return scatter_from_first(team.mesh(), {&whole, 1}).front().to(flat.device());
    }
  }
  if (team.mesh().size() > 1) {
    operands.add(item, flat);
  }
  return part_of(flat, layout, team.rank());
}

at::Tensor plain_copy(const at::Tensor& sharded) {
  check_filled(sharded);
  const NoDispatchGuard hidden;
  ShardedStorage& storage = *ShardedStorage::of(sharded);
  const at::Tensor view = view_onto(Team::of(storage).copy_of(storage.shard()), sharded);
  return is_whole_view(sharded) ? view : view.clone();
}

at::Tensor local_elements(const at::Tensor& sharded, bool watched) {
  const ShardedStorage& storage = *ShardedStorage::of(sharded);
  Team& team = Team::of(storage);
  const auto held = team.lock();
  const NoDispatchGuard hidden;
  const Shard& shard = storage.shard();
  const c10::InferenceMode countable(false);
  at::Tensor local;
  {
    const NoDispatchGuard still_hidden;  // Leaving inference mode brings autograd's keys back.
    local = shaped_as_chunk(alias(span_of(shard.now.data), shard.dtype, shard.now.data),
                            shard.layout, team.rank());
  }
  if (watched) {
    const NoDispatchGuard still_hidden;
    local.unsafeGetTensorImpl()->set_version_counter(c10::VariableVersion(0));
    team.local_edits().watch(storage.shared_shard(), local);
  }
  return local;
}

void begin_overwrite(c10::ArrayRef<at::Tensor> sharded, c10::ArrayRef<double> numbers,
                     c10::ArrayRef<at::Tensor> plain) {
  const NoDispatchGuard hidden;
  Operands operands;
  for (const double number : numbers) {
    operands.add_to_all(std::bit_cast<uint64_t>(number));
  }
  for (const at::Tensor& tensor : plain) {
    operands.add_to_all(tensor);
  }
  for (const at::Tensor& tensor : sharded) {
    ShardedStorage* storage = ShardedStorage::of(tensor);
    Team& team = Team::of(*storage);
    TORCH_INTERNAL_ASSERT(team.in_scope());
    team.begin_overwriting();
    const bool starting = std::exchange(storage->shard().starting, false);
    team.write({&storage, 1}, "a load or a compiled step", operands, [] {});
    operands.keep_to_host();
    storage->shard().starting = starting;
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
      if (Shard& shard = ShardedStorage::of(sharded[index])->shard(); changed[index]) {
        shard.unfilled = changed.back();
        shard.starting = false;
        shard.filled.reset();
      }
    }
  });
  std::vector<Team*> teams;
  for (const at::Tensor& tensor : sharded) {
    Team* team = &Team::of(*ShardedStorage::of(tensor));
    if (std::ranges::find(teams, team) == teams.end()) {
      changed = teams.emplace_back(team)->fence("the end of a load", Phase::kScope, changed);
    }
  }
  return {changed.begin(), changed.end()};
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
  team.write({&storage, 1}, kOp, Operands(), [&] { shard.now.data.copy_(mine); });
}

at::Tensor from_local(const at::Tensor& local, const at::Tensor& like, std::string_view op,
                      const Operands& operands, size_t item) {
  const ShardedStorage& storage = *ShardedStorage::of(like);
  const Shard& source = storage.shard();
  auto shard = std::make_shared<Shard>(derived_name(source.name), source.layout, local,
                                       source.device, source.counters);
  return Team::of(storage).create(std::move(shard), like.sizes(), like.strides(), op, operands,
                                  item);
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
      is_ordinary(value) && !value.is_meta(), "lazyshard: ", name,
      " is sharded, so its data must be an ordinary dense tensor. Call lazyshard.unshard first.");
  make_cast_plain(value);
  const NoDispatchGuard hidden;
  const at::Tensor dense = as_dense(theirs != nullptr ? plain_copy(value) : value);
  const ChunkLayout::Split* split = storage.shard().layout.split();
  const int ranks = Team::of(storage).size();
  const ChunkLayout layout = split != nullptr && std::ssize(split->sizes) == dense.dim()
                                 ? ChunkLayout(dense.sizes(), dense.strides(), split->spec, ranks)
                                 : ChunkLayout(dense.numel(), ranks);
  const auto team = Team::of(storage).shared_from_this();
  const int64_t replaced = storage.shard().chunk_bytes();
  const at::Tensor sharded = keep_own_part(storage, dense, layout, name);
  Shard& shard = ShardedStorage::of(sharded)->shard();
  shard.starting = storage.shard().starting;
  shard.has_run = storage.shard().has_run;
  shard.overruled = storage.shard().overruled;
  if (dense.is_same(value)) {
    note_origin(*ShardedStorage::of(sharded), value);
  }
  rebind(tensor, sharded);
  team->retire(replaced);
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
  if (!is_ordinary(state) || state.dim() == 0 || state.sizes() != parameter.sizes() ||
      !is_whole_view(parameter)) {
    return;
  }
  const ShardedStorage* own = ShardedStorage::of(state);
  if (own == nullptr && state.storage().nbytes() > state.nbytes() &&
      state.storage().use_count() > 1) {
    return;  // The optimizer may work on the buffer that it is part of.
  }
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
