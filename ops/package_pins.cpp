// The private ops through which the Python package keeps tensors gathered.

#include <torch/library.h>

#include "csrc/device/no_dispatch_guard.h"
#include "csrc/runtime/pins.h"
#include "csrc/tensor/filling.h"

namespace lazyshard {
namespace {

// The pins of each `with lazyshard.gathered(...)`. Python holds them by number and not as a custom
// class, whose methods would keep the GIL while they wait for the team's lock.
struct HeldPins {
  struct Entry {
    std::vector<Pin> pins;
    std::function<void()> at_the_end;
  };
  std::mutex mutex;
  std::unordered_map<int64_t, Entry> by_number;
  int64_t count = 0;
};

HeldPins& held_pins() {
  static auto* held = new HeldPins();  // Never destroyed: the teams have closed by then.
  return *held;
}

// What fails the job if the pinned copy of `tensor` has changed by then, other than through an op.
std::function<void()> watch_pinned_copy(const at::Tensor& tensor) {
  const auto look = [storage = static_cast<LazyStorage*>(tensor.storage().unsafeGetStorageImpl())] {
    const NoDispatchGuard hidden;
    return std::pair(storage->pinned.edition, fingerprint(storage->pinned.copy));
  };
  const auto source = c10::intrusive_ptr<ShardedStorage>::reclaim_copy(source_of(tensor));
  return [look, source, before = look()] {
    if (const auto after = look(); after.first == before.first && after.second != before.second) {
      Team& team = Team::of(*source);
      team.channel().report(
          c10::str("rank ", team.job_rank(), " wrote to ", source->shard().name,
                   " through its data pointer, which points to a copy. Write to the tensor, or run "
                   "that kernel inside summon_full_params."),
          Fault::kWrongValue);
    }
  };
}

// A `watched` tensor comes alone, and must be lazy.
int64_t pin_op(at::TensorList tensors, bool watched) {
  std::vector<Pin> pins;
  for (const at::Tensor& tensor : tensors) {
    if (CastStorage* cast = CastStorage::of(tensor)) {
      pins.emplace_back(*cast, /*writable=*/true);
    } else if (ShardedStorage* storage = ShardedStorage::of(tensor)) {
      check_filled(tensor);
      pins.emplace_back(*storage, /*writable=*/true);
    }
  }
  HeldPins::Entry entry{std::move(pins), watched ? watch_pinned_copy(tensors.at(0)) : nullptr};
  HeldPins& held = held_pins();
  const std::lock_guard lock(held.mutex);
  held.by_number.emplace(++held.count, std::move(entry));
  return held.count;
}

void unpin_op(int64_t number) {
  std::unique_lock lock(held_pins().mutex);
  const auto entry = held_pins().by_number.extract(number);
  lock.unlock();
  if (entry && entry.mapped().at_the_end) {
    entry.mapped().at_the_end();
  }
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(lazyshard, m) {
  m.def("_pin", &pin_op);
  m.def("_unpin", &unpin_op);
}

}  // namespace lazyshard
