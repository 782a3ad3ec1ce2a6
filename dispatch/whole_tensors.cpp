#include "dispatch/whole_tensors.h"

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "csrc/device/no_dispatch_guard.h"
#include "csrc/runtime/initialization.h"
#include "csrc/tensor/geometry.h"

namespace lazyshard {
namespace {

bool try_share_write(const Rule& rule, ShardedStorage* storage, const at::Tensor& whole) {
  ShardingContext& context = storage->context();
  const ChunkLayout& layout = storage->meta().layout;
  OperandHashes operands;
  if (rule.overwrites) {
    operands.replace();  // The rest of the tensor has been read, and so compared.
  }
  // The ranks' parts of random fills are as random together, under any seeds.
  const at::Tensor part = is_starting(*storage) && rule.ignores_input
                              ? part_of(whole, layout, context.rank())
                              : own_part(*storage, whole, layout, operands);
  if (!context.agrees_on({&storage, 1}, rule.name, operands)) {
    return false;
  }
  context.write({&storage, 1}, rule.name, operands, [&] { storage->local_data().copy_(part); });
  context.end_privacy(*storage);
  return true;
}

// A private tensor waits for a fence to be shared again, unless a collective may have made it
// alike.
void keep_write(const Rule& rule, ShardedStorage* storage, const at::Tensor& whole,
                bool is_declined) {
  const NoDispatchGuard hidden;
  ShardingContext& context = storage->context();
  const bool communicates = rule.kind == Kind::kCommunication;
  const bool offers =
      !is_declined && (!storage->is_private() || (communicates && !context.in_lockstep()));
  if (offers && try_share_write(rule, storage, whole)) {
    return;
  }
  // The root of a broadcast into the others' plain tensors has changed nothing.
  if (!communicates || storage->is_private() ||
      fingerprint(context.copy_of(*storage)) != fingerprint(whole)) {
    context.write_privately(*storage, whole, offers || is_declined);
  }
}

// Plain stand-ins for sharded operands. Operands that share a storage share its copy.
class Copies {
 public:
  void add(ShardedStorage& storage, bool written, bool needs_values) {
    auto [place, added] = index_.try_emplace(&storage, entries_.size());
    if (added) {
      const ShardMeta& shard = storage.meta();
      const NoDispatchGuard hidden;
      entries_.push_back(
          {&storage,
           needs_values ? storage.context().copy_of(storage)
                        : allocate_elements(shard.layout.numel(), shard.dtype, shard.device, false),
           {storage.counters(), shard.whole_bytes()}});
    }
    entries_[place->second].written |= written;
  }

  at::Tensor substitute(const at::Tensor& tensor) {
    const auto place = index_.find(ShardedStorage::of(tensor));
    if (place == index_.end()) {
      return tensor;
    }
    at::Tensor plain = view_onto(entries_[place->second].whole, tensor);
    // Some kernels save more for backward if an input requires a gradient.
    if (tensor.requires_grad() &&
        c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutogradFunctionality)) {
      plain.set_requires_grad(true);
    }
    return pairs_.emplace_back(std::move(plain), tensor).first;
  }

  at::Tensor original_of(const at::Tensor& tensor) const {
    const auto pair =
        std::ranges::find_if(pairs_, [&](const auto& pair) { return pair.first.is_same(tensor); });
    return pair != pairs_.end() && entries_[index_.at(ShardedStorage::of(pair->second))].written
               ? pair->second
               : tensor;
  }

  void keep_writes(const Rule& rule, bool is_declined) const {
    for (const auto& [plain, sharded] : pairs_) {
      const ShardedStorage& storage = *ShardedStorage::of(sharded);
      TORCH_CHECK(plain.sizes() == sharded.sizes() && same_geometry(plain, sharded),
                  "lazyshard: ", rule.name, " on rank ", storage.context().global_rank(),
                  " would reshape ", storage.meta().name, " from ", sharded.sizes(), " to ",
                  plain.sizes(), ". Assign the result to its .data instead.");
    }
    for (const Entry& entry : entries_) {
      if (entry.written) {
        keep_write(rule, entry.storage, entry.whole, is_declined);
      }
    }
  }

 private:
  struct Entry {
    ShardedStorage* storage;
    at::Tensor whole;
    GatheredBytes counted;
    bool written = false;
  };

  std::vector<Entry> entries_;
  std::unordered_map<const ShardedStorage*, size_t> index_;
  std::vector<std::pair<at::Tensor, at::Tensor>> pairs_;  // Stand-in and original.
};

// The other ranks' values are gone, and only a broadcast from the first does not need them.
void check_not_overruled(const Call& call, const ShardedStorage& storage) {
  if (is_overruled(storage) && call.rule.name.find("c10d") != std::string_view::npos) {
    const c10::IValue root = call.named("root_rank");
    TORCH_CHECK(call.rule.name == "c10d::broadcast_" && root.toInt() == 0, "lazyshard: on rank ",
                storage.context().global_rank(), ", ", call.rule.name,
                " needs this rank's own values of ", storage.meta().name,
                ", which was initialized with the first rank's. Run it on the plain "
                "tensor, and then copy that in.");
  }
}

void wait_for_communication(const Stack& results) {
  for (const c10::IValue& result : results) {
    if (const auto work = work_in(result)) {
      work->wait();
    }
  }
}

}  // namespace

void run_pinned(const Call& call) {
  c10::SmallVector<Pin, 4> pins;
  call.for_each_tensor([&](const TensorArgument&, const at::Tensor& tensor) {
    if (ShardedStorage* storage = ShardedStorage::of(tensor)) {
      pins.emplace_back(*storage);
    }
  });
  call.run();
  std::ranges::for_each(pins, &Pin::confirm);
  for (const c10::IValue& result : call.results()) {
    Call::for_each_in(result, restore_key);
  }
}

void run_on_copies(const Call& call, Copy which) {
  Copies copies;
  bool writes = false;
  call.for_each_tensor([&](const TensorArgument& spec, const at::Tensor& tensor) {
    ShardedStorage* storage = ShardedStorage::of(tensor);
    if (storage != nullptr && (which == Copy::kAll || call.writes(spec))) {
      check_not_overruled(call, *storage);
      copies.add(
          *storage, call.writes(spec),
          !(call.rule.ignores_input && call.rule.tensors.size() == 1 && is_whole_view(tensor)));
      writes = writes || call.writes(spec);
    }
  });
  Stack stack = call.arguments();
  for (const TensorArgument& spec : call.rule.tensors) {
    stack[spec.index] = map_tensors(
        stack[spec.index], [&](const at::Tensor& tensor) { return copies.substitute(tensor); });
  }
  run_pinned(call.with(stack));
  if (writes) {
    wait_for_communication(stack);
    copies.keep_writes(call.rule, which == Copy::kWrittenAlone);
    call.count_writes();
    for (c10::IValue& result : stack) {
      result =
          map_tensors(result, [&](const at::Tensor& tensor) { return copies.original_of(tensor); });
    }
  }
  call.finish(std::move(stack));
}

void run_on_whole_tensors(const Call& call, const Operands& operands) {
  if (operands.writes) {
    run_on_copies(call, Copy::kWritten);
  } else {
    run_pinned(call);
  }
}

}  // namespace lazyshard
