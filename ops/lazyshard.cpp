#include <lazyshard/lazyshard.h>
#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

#include "csrc/runtime/sections.h"
#include "csrc/runtime/teams.h"
#include "csrc/runtime/tensors.h"
#include "csrc/tensor/filling.h"
#include "csrc/tensor/geometry.h"
#include "dispatch/registration.h"
#include "ops/entry.h"

namespace lazyshard {
namespace {

std::vector<NamedTensor> distinct(const torch::OrderedDict<std::string, at::Tensor>& tensors) {
  std::vector<NamedTensor> named;
  std::unordered_set<const c10::TensorImpl*> seen;
  for (const auto& item : tensors) {
    if (item.value().defined() && seen.insert(item.value().unsafeGetTensorImpl()).second) {
      named.push_back({item.key(), item.value()});
    }
  }
  return named;
}

// Runs `body`, then `close` with whether it completed.
void run_then_close(const std::function<void()>& body, void (*close)(bool)) {
  try {
    body();
  } catch (...) {
    close(false);
    throw;
  }
  close(true);
}

}  // namespace

Group gloo_group(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size) {
  TORCH_CHECK_VALUE(store && 0 <= rank && rank < size,
                    "lazyshard: a group needs a store and 0 <= rank < size, not rank ", rank,
                    " of ", size, ".");
  return make_gloo_group(store, rank, size);
}

void shard(torch::nn::Module& module, const Group& group, const Options& options) {
  const ShardResult result =
      shard_named({distinct(module.named_parameters()), {}, distinct(module.named_buffers())},
                  {group}, options, std::nullopt);
  if (!result.fallback.empty()) {
    LOG(INFO) << "lazyshard: using the c10d transport, since " << result.fallback;
  }
}

void unshard(torch::nn::Module& module) {
  std::ranges::for_each(module.parameters(), unshard_in_place);
}

at::Tensor shard_tensor(const at::Tensor& tensor, const Group& group) {
  register_kernels();
  return shard_alone(*team_for({group}, tensor.device()), tensor);
}

bool is_sharded(const at::Tensor& tensor) { return ShardedStorage::of(tensor) != nullptr; }

at::Tensor local_shard(const at::Tensor& tensor) {
  ShardedStorage& storage = sharded_storage(tensor, "local_shard");
  TORCH_CHECK_VALUE(is_whole_view(tensor),
                    "lazyshard: local_shard takes a whole sharded tensor, not a partial view of ",
                    storage.shard().name, ".");
  check_filled(tensor);
  return local_elements(tensor, /*watched=*/true);
}

at::Tensor full_tensor(const at::Tensor& tensor) {
  return is_sharded(tensor) ? plain_copy(tensor) : tensor.detach().clone();
}

void backward(const at::Tensor& loss, const at::Tensor& gradient, bool retain_graph) {
  begin_backward({loss});
  run_then_close([&] { loss.backward(gradient, retain_graph); }, end_backward);
}

void collective(const std::function<void()>& body) {
  enter_scope("lazyshard.collective()");
  run_then_close(body, leave_scope);
}

void step(torch::optim::Optimizer& optimizer) {
  std::vector<at::Tensor> parameters;
  for (const auto& group : optimizer.param_groups()) {
    parameters.insert(parameters.end(), group.params().begin(), group.params().end());
  }
  enter_step(parameters);
  run_then_close([&] { optimizer.step(); }, leave_scope);
}

}  // namespace lazyshard
