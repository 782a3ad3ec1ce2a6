#include "csrc/runtime/parameters.h"

#include <torch/csrc/autograd/variable.h>

#include "csrc/runtime/team.h"

namespace lazyshard {

void Parameters::add(const at::Tensor& tensor) {
  if (index_.insert(tensor.unsafeGetTensorImpl()).second) {
    entries_.emplace_back(tensor.getIntrusivePtr());
  }
  namespace autograd = torch::autograd::impl;
  if (autograd::materialize_autograd_meta(tensor)->post_acc_grad_hooks_ == nullptr) {
    autograd::set_post_acc_grad_hooks(tensor, std::make_unique<StrayBackwardCheck>());
  }
}

void Parameters::rearrange(std::span<const int32_t> positions) {
  std::vector<Entry> before = std::exchange(entries_, {});
  index_.clear();
  for (const int32_t position : positions) {
    index_.insert(before[position]._unsafe_get_target());
    entries_.push_back(std::move(before[position]));
  }
}

void StrayBackwardCheck::operator()(const at::Tensor& tensor) {
  const ShardedStorage* storage = ShardedStorage::of(tensor);
  if (storage != nullptr) {
    Team::of(*storage).channel().check();  // A team that has failed holds no rounds.
  }
  const bool is_traced = tensor.grad().key_set().has(c10::DispatchKey::Python);
  TORCH_CHECK(storage == nullptr || is_traced || storage->shard().unsynced,
              "lazyshard: the gradient of ", storage->shard().name,
              " came from a backward that lazyshard did not see, so it is not averaged. Call "
              "lazyshard::backward(loss) in C++, or torch.ops.lazyshard.backward(loss) if only the "
              "native library is loaded.");
}

}  // namespace lazyshard
