#include "csrc/runtime/setup/sharding.h"

#include "csrc/device/no_dispatch_guard.h"
#include "csrc/runtime/pin.h"
#include "csrc/runtime/registry.h"
#include "csrc/runtime/runtime.h"
#include "csrc/runtime/setup/model_builder.h"
#include "csrc/runtime/setup/options.h"
#include "csrc/runtime/setup/spec_checks.h"
#include "csrc/runtime/tensors.h"
#include "csrc/tensor/geometry.h"
#include "csrc/transport/scatter.h"

namespace lazyshard {
namespace {

constexpr std::string_view kSharding = "shard()";

// The fences around a change to what is sharded. Nobody reads between them. `complete` fills in the
// rest of `spec`, and the change is made only if every rank's is right.
void between_fences(ShardingContext& context, const ModelSpec& spec,
                    c10::function_ref<void(const MeshRanks&)> complete,
                    c10::function_ref<void()> change) {
  Runtime& runtime = context.runtime();
  const auto held = runtime.lock_to_write();
  const NoDispatchGuard hidden;
  for (const NamedTensor& parameter : spec.parameters) {
    make_cast_plain(parameter.tensor);
  }
  runtime.fences.fence(kSharding, Phase::kScope);
  try {
    const MeshRanks ranks{runtime.mesh.all_ranks(), context.size(), context.global_rank()};
    check_alike(runtime.mesh, [&] {
      complete(ranks);
      return check_spec(context, spec);
    });
    change();
  } catch (const c10::ValueError&) {
    runtime.fences.check_in(kSharding);
    throw;
  } catch (const std::exception&) {  // Out of memory, say, with the others waiting.
    runtime.watchdog.or_fail(kSharding, [] { throw; });
  }
  runtime.fences.check_in("the end of shard()");
}

// Leaves out of `spec` what another model has taken, and returns the counters of `model`.
std::shared_ptr<Counters> keep_own_parameters(ModelSpec& spec, int64_t model) {
  auto counters = std::make_shared<Counters>();
  counters->model = model;
  std::erase_if(spec.parameters, [&](const NamedTensor& named) {
    const ShardedStorage* storage = ShardedStorage::of(named.tensor);
    if (storage == nullptr) {
      return false;
    }
    if (storage->counters()->model == model) {
      counters = storage->counters();
    } else if (storage->is_in_unit()) {
      Runtime::of(*storage).parameters.add(named.tensor);
      return true;
    }
    return false;
  });
  return counters;
}

void add_whole_tensors(Runtime& runtime, const ModelSpec& spec) {
  for (const NamedTensor& replica : spec.replicas) {
    if (!runtime.replicas.contains(replica.tensor)) {
      copy_from_first(runtime.mesh, replica.tensor);
      runtime.replicas.add(replica.tensor);
    }
  }
  if (!spec.replicas.empty()) {  // Now, and not in the middle of a backward.
    for (const Channel* channel : runtime.mesh.channels()) {
      runtime.mesh.host_communicator(*channel);
    }
  }
  for (const NamedTensor& buffer : spec.buffers) {
    if (spec.device && buffer.tensor.device() != *spec.device) {
      rebind(buffer.tensor, buffer.tensor.to(*spec.device));
    }
    copy_from_first(runtime.mesh, buffer.tensor);
  }
}

}  // namespace

void check_arguments(const Groups& groups, c10::Device device, const std::string& problem,
                     const std::vector<std::string>& lines) {
  const auto context = context_for(groups, device);
  Runtime& runtime = context->runtime();
  const auto held = runtime.lock_to_write();
  runtime.fences.check_in(kSharding);
  check_alike(runtime.mesh, problem, lines);
}

void agree_on_options(const Groups& groups, c10::Device device, const Options& options) {
  const auto context = context_for(groups, device);
  Runtime& runtime = context->runtime();
  const auto held = runtime.lock_to_write();
  runtime.fences.check_in(kSharding);
  check_alike(runtime.mesh, [&] {
    return option_lines(options, check_options(options, groups.replicate_dim.group != nullptr));
  });
}

ShardResult shard_model(const Groups& groups, ModelSpec tensors, const Options& options,
                        std::optional<int64_t> model) {
  std::shared_ptr<ShardingContext> context;
  for (const NamedTensor& named : tensors.parameters) {
    // Even if that context has just failed. This rank would wait alone for a new one.
    const ShardedStorage* storage = ShardedStorage::of(named.tensor);
    if (storage != nullptr && storage->counters()->model == model) {
      context = storage->context().shared_from_this();
      break;
    }
  }
  if (!context) {
    context = context_for(mesh_for(check_options(options, /*has_replicas=*/true), groups),
                          options.device.value_or(tensors.target_device()));
  }
  return shard_model(*context, std::move(tensors), options, model);
}

ShardResult shard_model(ShardingContext& context, ModelSpec tensors, const Options& options,
                        std::optional<int64_t> model) {
  static std::atomic<int64_t> model_count = 0;
  Runtime& runtime = context.runtime();
  for (Channel* channel : runtime.mesh.channels()) {
    channel->set_timeout(options.timeout.value_or(channel->timeout()));
  }
  for (const NamedTensor& named : tensors.parameters) {
    if (ShardedStorage::of(named.tensor) != nullptr && !is_whole_view(named.tensor)) {
      unshard_in_place(named.tensor);
    }
  }
  ShardResult result{context.shared_from_this(), model ? *model : ++model_count, ""};
  auto built = std::make_unique<Model>();
  built->counters = std::make_shared<Counters>();
  built->counters->model = result.model;
  const auto complete = [&](const MeshRanks& ranks) {
    apply_options(tensors, options, ranks, /*regroups=*/model.has_value());
    if (model) {
      built->counters = keep_own_parameters(tensors, *model);
    }
  };
  between_fences(context, tensors, complete, [&] {
    if (!tensors.parameters.empty()) {
      result.fallback = build_model(context, tensors, *built);
      runtime.models.push_back(std::move(built));
    }
    add_whole_tensors(runtime, tensors);
  });
  return result;
}

bool needs_regrouping(c10::ArrayRef<at::Tensor> parameters) {
  bool needs = false;
  for (const at::Tensor& parameter : parameters) {
    const ShardedStorage* storage = ShardedStorage::of(parameter);
    if (storage != nullptr && Runtime::of(*storage).watchdog.failed()) {
      return false;
    }
    needs = needs || !is_whole_view(parameter) || !storage->is_in_unit() ||
            !Runtime::of(*storage).parameters.contains(parameter);
  }
  return needs;
}

at::Tensor shard_alone(const Groups& groups, const at::Tensor& tensor,
                       const std::optional<ChunkShardingSpec>& spec) {
  return shard_alone(*context_for(groups, tensor.device()), tensor, spec);
}

at::Tensor shard_alone(ShardingContext& context, const at::Tensor& tensor,
                       const std::optional<ChunkShardingSpec>& spec) {
  Runtime& runtime = context.runtime();
  const at::Tensor plain = ShardedStorage::of(tensor) != nullptr ? plain_copy(tensor) : tensor;
  ModelSpec alone;
  NamedTensor& named = alone.parameters.emplace_back(NamedTensor{"the tensor", plain});
  const auto complete = [&](const MeshRanks& ranks) {
    if (spec) {
      auto [chunks, device] = resolve_spec(*spec, ranks, named.name);
      named.chunks = std::move(chunks);
      alone.device = plain.is_meta() ? std::nullopt : device;
    }
  };
  at::Tensor sharded;
  between_fences(context, alone, complete, [&] {
    const Scattered whole{as_dense(plain), layout_of(named, context.size())};
    const c10::Device target = alone.target_device();
    at::Tensor mine = scatter_from_first(runtime.mesh, {&whole, 1})
                          .front()
                          .to(target, plain.scalar_type(), false, /*copy=*/true);
    auto shard =
        std::make_shared<Shard>(c10::str("the tensor of shape ", tensor.sizes()), whole.layout,
                                std::move(mine), target, std::make_shared<Counters>());
    sharded =
        context.create(std::move(shard), whole.dense.sizes(), whole.dense.strides(), kSharding);
    runtime.parameters.add(sharded);
    if (runtime.mesh.is_replicated() && target.is_cpu()) {
      runtime.transports.averager(target);
    }
  });
  return sharded.set_requires_grad(tensor.requires_grad());
}

}  // namespace lazyshard
