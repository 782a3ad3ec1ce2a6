#include "csrc/runtime/sharding.h"

#include "csrc/device/no_dispatch_guard.h"
#include "csrc/runtime/manifest_checks.h"
#include "csrc/runtime/model_builder.h"
#include "csrc/runtime/pins.h"
#include "csrc/runtime/tensors.h"
#include "csrc/tensor/geometry.h"
#include "csrc/transport/scatter.h"

namespace lazyshard {
namespace {

constexpr std::string_view kSharding = "shard()";

// The fences around a change to what is sharded. Nobody reads between them.
template <typename Change>
void between_fences(Team& team, const Manifest& manifest, Change change) {
  const auto held = team.lock();
  const NoDispatchGuard hidden;
  for (const NamedTensor& parameter : manifest.parameters) {
    make_cast_plain(parameter.tensor);
  }
  team.fence(kSharding, Phase::kScope);
  try {
    check_manifest(team, manifest);
    change();
  } catch (const c10::ValueError&) {
    team.check_in(kSharding);
    throw;
  } catch (const std::exception&) {  // Out of memory, say, with the others waiting.
    team.channel().or_fail(kSharding, [] { throw; });
  }
  team.check_in("the end of shard()");
}

}  // namespace

ShardResult shard_model(Team& team, Manifest manifest, std::optional<int64_t> model_id) {
  auto model = std::make_unique<Model>();
  model->counters = std::make_shared<Counters>();
  std::erase_if(manifest.parameters, [&](const NamedTensor& named) {
    const ShardedStorage* storage = ShardedStorage::of(named.tensor);
    if (storage != nullptr && !is_whole_view(named.tensor)) {
      unshard_in_place(named.tensor);
      return false;
    }
    if (storage == nullptr || !model_id) {
      return false;
    }
    const Shard& shard = storage->shard();
    if (shard.counters->model == *model_id) {
      model->counters = shard.counters;
    }
    const bool taken = shard.unit != nullptr && shard.counters->model != *model_id;
    if (taken) {
      Team::of(*storage).parameters().add(named.tensor);
    }
    return taken;
  });

  static std::atomic<int64_t> model_count = 0;
  ShardResult result{model->counters->model = model_id ? *model_id : ++model_count, ""};
  between_fences(team, manifest, [&] {
    if (!manifest.parameters.empty()) {
      result.fallback = build_model(team, manifest, *model);
      team.models().push_back(std::move(model));
    }
    for (const NamedTensor& replica : manifest.replicas) {
      if (!team.replicas().contains(replica.tensor)) {
        copy_from_first(team.mesh(), replica.tensor);
        team.replicas().add(replica.tensor);
      }
    }
    for (const NamedTensor& buffer : manifest.buffers) {
      copy_from_first(team.mesh(), buffer.tensor);
    }
  });
  return result;
}

void check_arguments(Team& team, const std::string& problem,
                     const std::vector<std::string>& lines) {
  const auto held = team.lock();
  team.check_in(kSharding);
  check_alike(team, problem, lines);
}

bool is_seated(const at::Tensor& parameter) {
  if (!is_whole_view(parameter)) {
    return false;
  }
  const ShardedStorage& storage = *ShardedStorage::of(parameter);
  return storage.shard().unit != nullptr && Team::of(storage).parameters().contains(parameter);
}

at::Tensor shard_alone(Team& team, const at::Tensor& tensor, const std::optional<ChunkSpec>& spec,
                       std::optional<c10::Device> device) {
  const at::Tensor plain = ShardedStorage::of(tensor) != nullptr ? plain_copy(tensor) : tensor;
  const std::string name = c10::str("the tensor of shape ", tensor.sizes());
  Manifest manifest;
  manifest.parameters.push_back({"the tensor", plain, spec});
  manifest.device = plain.is_meta() ? std::nullopt : device;
  at::Tensor sharded;
  between_fences(team, manifest, [&] {
    const Scattered whole{as_dense(plain), layout_of(manifest.parameters.front(), team.size())};
    const c10::Device target = manifest.target_device();
    at::Tensor mine = scatter_from_first(team.mesh(), {&whole, 1})
                          .front()
                          .to(target, plain.scalar_type(), false, /*copy=*/true);
    auto shard = std::make_shared<Shard>(name, whole.layout, std::move(mine), target,
                                         std::make_shared<Counters>());
    sharded = team.create(std::move(shard), whole.dense.sizes(), whole.dense.strides(), kSharding);
    team.parameters().add(sharded);
  });
  return sharded.set_requires_grad(tensor.requires_grad());
}

}  // namespace lazyshard
