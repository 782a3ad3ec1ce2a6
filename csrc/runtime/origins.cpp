#include "csrc/runtime/origins.h"

#include <ATen/ops/empty.h>

#include <unordered_map>

#include "csrc/device/no_dispatch_guard.h"
#include "csrc/runtime/context.h"
#include "csrc/runtime/shard.h"
#include "csrc/tensor/fingerprint.h"

namespace lazyshard {
namespace {

struct Origin {
  ShardPtr shard;
  c10::Storage storage;  // Empty once it has been found edited.
  int64_t offset;
  uint64_t hash;
  bool is_part;  // Of a larger buffer.
  int64_t writes;

  bool matters() const { return !shard->is_freed() && (shard->init.writes == writes || is_part); }

  bool is_edited() const {
    if (!storage) {
      return true;
    }
    if (static_cast<int64_t>(storage.nbytes()) <
        offset * shard->itemsize() + shard->whole_bytes()) {
      return false;  // The program has freed it by resizing.
    }
    const NoDispatchGuard hidden;
    const at::Tensor values = at::empty({0}, at::TensorOptions(shard->device).dtype(shard->dtype));
    return fingerprint(values.set_(storage, offset, {shard->layout.numel()})) != hash;
  }
};

struct Origins {
  std::mutex mutex;
  std::unordered_map<const Shard*, Origin> by_shard;
  std::unordered_map<const c10::StorageImpl*, size_t> holds;  // How many of them hold each.
  std::atomic<bool> any = false;

  void let_go(Origin& origin) {
    if (const auto* storage = origin.storage.unsafeGetStorageImpl();
        storage && --holds[storage] == 0) {
      holds.erase(storage);
    }
    origin.storage = {};
  }
};

Origins& origins() {
  static auto* all = new Origins();  // Never destroyed: tensors may outlive static destructors.
  return *all;
}

}  // namespace

void note_origin(const ShardedStorage& sharded, const at::Tensor& origin) {
  release_origins();
  Origins& all = origins();
  const std::lock_guard lock(all.mutex);
  if (const auto earlier = all.by_shard.find(&sharded.shard()); earlier != all.by_shard.end()) {
    all.let_go(earlier->second);
  }
  all.by_shard.insert_or_assign(
      &sharded.shard(),
      Origin{sharded.shared_shard(), origin.storage(), origin.storage_offset(), fingerprint(origin),
             origin.storage().nbytes() > origin.nbytes(), sharded.shard().init.writes});
  ++all.holds[origin.storage().unsafeGetStorageImpl()];
  all.any = sharded.shard().init.follows_origin = true;
}

void check_origin(const ShardedStorage& sharded) {
  Origins& all = origins();
  if (!all.any) {
    return;
  }
  if (sharded.shard().init.follows_origin) {
    release_origins();
  }
  const std::lock_guard lock(all.mutex);
  const auto found = all.by_shard.find(&sharded.shard());
  TORCH_CHECK(found == all.by_shard.end() || !found->second.matters() || !found->second.is_edited(),
              "lazyshard: rank ", sharded.context().global_rank(),
              " has edited the tensor that it assigned to the .data of ", sharded.shard().name,
              ". A sharded tensor cannot share a plain one's memory. Assign it again after each "
              "edit, or assign a clone.");
}

void release_origins() {
  Origins& all = origins();
  if (!all.any) {
    return;
  }
  const std::lock_guard lock(all.mutex);
  for (auto place = all.by_shard.begin(); place != all.by_shard.end();) {
    Origin& origin = place->second;
    bool forget = !origin.matters();
    if (!forget && origin.storage &&
        origin.storage.use_count() == all.holds[origin.storage.unsafeGetStorageImpl()]) {
      forget = !origin.is_edited();
      all.let_go(origin);
    }
    if (forget) {
      origin.shard->init.follows_origin = false;
      all.let_go(origin);
    }
    place = forget ? all.by_shard.erase(place) : std::next(place);
  }
  all.any = !all.by_shard.empty();
}

}  // namespace lazyshard
