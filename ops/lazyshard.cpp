#include <lazyshard/lazyshard.h>
#include <torch/optim/optimizer.h>

#include "csrc/runtime/guards/gathered.h"
#include "csrc/runtime/guards/mixed_precision.h"
#include "csrc/runtime/guards/no_sync.h"
#include "csrc/runtime/guards/summon.h"
#include "csrc/runtime/queries.h"
#include "csrc/runtime/reduce/forward_casts.h"
#include "csrc/runtime/reduce/reach.h"
#include "csrc/runtime/scopes.h"
#include "csrc/runtime/setup/native_models.h"
#include "csrc/runtime/tensors.h"
#include "dispatch/registration.h"
#include "ops/modules.h"

namespace lazyshard {
namespace {

int64_t summon(const torch::nn::Module& module, const std::vector<at::Tensor>& states,
               const SummonOptions& options) {
  std::vector<at::Tensor> tensors;
  std::vector<std::string> names;
  for (const NamedTensor& named : parameters_of(module)) {
    tensors.push_back(named.tensor);
    names.push_back(named.name);
  }
  tensors.insert(tensors.end(), states.begin(), states.end());
  return open_guard(std::make_unique<Summon>(tensors, names, options));
}

}  // namespace

Group gloo_group(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size) {
  TORCH_CHECK_VALUE(store && 0 <= rank && rank < size,
                    "lazyshard: a group needs a store and 0 <= rank < size, not rank ", rank,
                    " of ", size, ".");
  return make_gloo_group(store, rank, size);
}

Group gloo_subgroup(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                    const std::vector<int>& ranks) {
  TORCH_CHECK_VALUE(store && std::ranges::count(ranks, rank) == 1,
                    "lazyshard: a subgroup needs a store, and ranks that list rank ", rank,
                    " once.");
  return make_gloo_group(store, std::ranges::find(ranks, rank) - ranks.begin(), std::ssize(ranks),
                         ranks);
}

void shard(torch::nn::Module& module, const Group& group, const Options& options) {
  register_kernels();
  shard_natively(group, {parameters_of(module), {}, buffers_of(module)}, options);
}

void unshard(torch::nn::Module& module) { unshard_natively(tensors_of(parameters_of(module))); }

at::Tensor shard_tensor(const at::Tensor& tensor, const Group& group) {
  register_kernels();
  return shard_alone(Groups(MeshDimension(group)), tensor);
}

at::Tensor shard_tensor(const at::Tensor& tensor, const Group& group,
                        const ChunkShardingSpec& spec) {
  register_kernels();
  return shard_alone(Groups(MeshDimension(group)), tensor, spec);
}

bool is_sharded(const at::Tensor& tensor) { return ShardedStorage::of(tensor) != nullptr; }

at::Tensor local_shard(const at::Tensor& tensor) { return checked_local_shard(tensor); }

at::Tensor full_tensor(const at::Tensor& tensor) { return whole_copy(tensor); }

at::Tensor cast_for_forward(const at::Tensor& parameter, std::optional<c10::ScalarType> dtype) {
  return make_forward_cast(parameter, dtype);
}

std::map<std::string, int64_t> stats(const torch::nn::Module& module) {
  return stats_of(tensors_of(parameters_of(module)));
}

void backward(const at::Tensor& loss, const at::Tensor& gradient, bool retain_graph) {
  Summon::refuse_backward();
  const bool alone = is_alone(find_reach(loss, {}), /*has_other_model=*/false);
  if (!alone) {
    regroup_native_models();
  }
  begin_backward({.roots = loss, .is_alone = alone});
  run_then_close([&] { loss.backward(gradient, retain_graph); }, end_backward);
}

void collective(const std::function<void()>& body) {
  enter_scope(kCollectiveTopic);
  run_then_close(body, leave_scope);
}

void step(torch::optim::Optimizer& optimizer) {
  const OptimizerTensors tensors = tensors_of(optimizer);
  enter_step(Step(tensors.parameters, tensors.states, tensors.owners));
  run_then_close([&] { optimizer.step(); }, leave_scope);
}

detail::ScopedGuard::~ScopedGuard() noexcept(false) {  // NOLINT(bugprone-exception-escape)
  if (std::uncaught_exceptions() == exceptions_) {
    leave_guard(handle_, /*completed=*/true);
    return;
  }
  try {
    leave_guard(handle_, /*completed=*/false);
  } catch (const c10::Error&) {  // The exception that is on its way says more.
  }
}

SummonGuard::SummonGuard(const torch::nn::Module& module, const SummonOptions& options)
    : ScopedGuard(summon(module, {}, options)) {}

SummonGuard::SummonGuard(const torch::nn::Module& module, const torch::optim::Optimizer& optimizer,
                         const SummonOptions& options)
    : ScopedGuard(summon(module, tensors_of(optimizer).states, options)) {}

SummonGuard::SummonGuard(const std::vector<at::Tensor>& tensors, const SummonOptions& options)
    : ScopedGuard(
          open_guard(std::make_unique<Summon>(tensors, std::vector<std::string>(), options))) {}

GatheredGuard::GatheredGuard(const torch::nn::Module& module)
    : GatheredGuard(tensors_of(parameters_of(module))) {}

GatheredGuard::GatheredGuard(const std::vector<at::Tensor>& tensors)
    : ScopedGuard(open_guard(std::make_unique<Gathered>(tensors, /*watched=*/false))) {}

NoSyncGuard::NoSyncGuard(const torch::nn::Module& module)
    : NoSyncGuard(tensors_of(parameters_of(module))) {}

NoSyncGuard::NoSyncGuard(const std::vector<at::Tensor>& parameters)
    : ScopedGuard(open_guard(std::make_unique<NoSync>(parameters))) {}

MixedPrecisionGuard::MixedPrecisionGuard(const torch::nn::Module& module)
    : ScopedGuard(open_guard(std::make_unique<MixedPrecision>(tensors_of(parameters_of(module))))) {
}

}  // namespace lazyshard
