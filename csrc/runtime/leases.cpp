#include "csrc/runtime/leases.h"

#include <unordered_map>

#include "csrc/control/agreement.h"
#include "csrc/runtime/registry.h"
#include "csrc/runtime/runtime.h"
#include "csrc/runtime/tensors.h"

namespace lazyshard {
namespace {

struct OpenLeases {
  std::mutex mutex;
  std::unordered_map<int64_t, std::shared_ptr<Lease>> by_number;
  int64_t count = 0;
};

OpenLeases& open_leases() {
  static auto* open = new OpenLeases();  // Never destroyed: a save may outlast the statics.
  return *open;
}

std::shared_ptr<Lease> close_lease(int64_t number) {
  OpenLeases& open = open_leases();
  const std::lock_guard lock(open.mutex);
  const auto node = open.by_number.extract(number);
  return node ? node.mapped() : nullptr;
}

std::shared_ptr<ShardingContext> context_numbered(int64_t number) {
  std::shared_ptr<ShardingContext> found;
  for (const auto& context : working_contexts(Fault::kLoss)) {
    found = reinterpret_cast<intptr_t>(context.get()) == number ? context : found;
  }
  TORCH_CHECK_WITH(DistError, found, "lazyshard: the ranks of a background save have parted.");
  return found;
}

}  // namespace

int64_t open_lease(const at::Tensor& sharded) {
  const ShardedStorage& storage = sharded_storage(sharded, "a save");
  Runtime& runtime = Runtime::of(storage);
  const auto held = runtime.lock_to_write();
  Shard& shard = storage.shard();
  std::shared_ptr<Lease> lease = ShardStore::lease(shard);
  if (shard.is_being_written() || runtime.edits.has_alias(shard) ||
      shard.average.sum != AverageState::Sum::kNone) {
    lease->copy_out();  // No write would announce the next change.
  }
  OpenLeases& open = open_leases();
  const std::lock_guard lock(open.mutex);
  open.by_number.emplace(++open.count, std::move(lease));
  return open.count;
}

at::Tensor take_lease(int64_t number) {
  const std::shared_ptr<Lease> lease = close_lease(number);
  TORCH_INTERNAL_ASSERT(lease != nullptr, "a lease was taken twice");
  return lease->take();
}

void end_lease(int64_t number) { close_lease(number); }

int64_t identify_ranks(const at::Tensor& sharded) {
  return reinterpret_cast<intptr_t>(&sharded_storage(sharded, "a save").context());
}

void check_for_losses(int64_t number) {
  context_numbered(number)->runtime().watchdog.check(Fault::kDeadlock);
}

std::string first_text_aside_among(int64_t number, int64_t series, const std::string& text) {
  const std::shared_ptr<ShardingContext> context = context_numbered(number);
  Mesh& mesh = context->runtime().mesh;
  return first_text_aside(mesh.replicate_dim(), series,
                          first_text_aside(mesh.shard_dim(), series, text));
}

}  // namespace lazyshard
