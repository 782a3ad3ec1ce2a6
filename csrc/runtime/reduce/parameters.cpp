#include "csrc/runtime/reduce/parameters.h"

#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "csrc/compat/autograd.h"
#include "csrc/runtime/guards/no_sync.h"
#include "csrc/runtime/runtime.h"
#include "csrc/runtime/setup/native_models.h"

namespace lazyshard {

void Parameters::add(const at::Tensor& tensor) {
  if (index_.insert(tensor.unsafeGetTensorImpl()).second) {
    entries_.emplace_back(tensor.getIntrusivePtr());
  }
  if (auto& hook = compat::post_accumulate_hook(tensor); hook == nullptr) {
    hook = std::make_unique<StrayBackwardCheck>();
  }
}

void Parameters::rearrange(std::span<const int32_t> positions) {
  std::vector<Entry> before = std::exchange(entries_, {});
  index_.clear();
  for (const int32_t position : positions) {
    index_.insert(before[position].lock().get());
    entries_.push_back(std::move(before[position]));
  }
}

void StrayBackwardCheck::operator()(const at::Tensor& leaf) {
  const at::Tensor tensor = carrier_ ? at::Tensor(carrier_->lock()) : leaf;
  const ShardedStorage* storage = ShardedStorage::of(tensor);
  if (storage != nullptr) {
    Runtime::of(*storage).watchdog.check();  // A context that has failed gets no BackwardPass.
  }
  const bool is_traced = carrier_ ? c10::impl::dispatch_mode_enabled()
                                  : leaf.grad().key_set().has(c10::DispatchKey::Python);
  if (is_traced || (storage != nullptr && storage->shard().grad.unsynced)) {
    return;
  }
  const auto replaced = storage == nullptr ? find_native_parameter(tensor) : std::nullopt;
  const auto is_it = [&](const at::Tensor& other) { return other.is_same(tensor); };
  if (replaced && std::ranges::any_of(NoSync::all_parameters(), is_it)) {
    return;  // The next backward that averages will shard it again.
  }
  TORCH_CHECK(storage == nullptr && !replaced, "lazyshard: the gradient of ",
              replaced ? "'" + replaced->name + "'" : storage->shard().name,
              " came from a backward that lazyshard did not see, so it is not averaged. Call "
              "lazyshard::backward(loss) in C++, or torch.ops.lazyshard.backward(loss) if only the "
              "native library is loaded.");
}

}  // namespace lazyshard
