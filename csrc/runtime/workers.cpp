#include "csrc/runtime/workers.h"

#include "csrc/control/exchange.h"
#include "csrc/device/no_dispatch_guard.h"
#include "csrc/runtime/gather/gather_to_all.h"
#include "csrc/runtime/runtime.h"
#include "csrc/runtime/tensors.h"
#include "csrc/tensor/geometry.h"

namespace lazyshard {
namespace {

constexpr std::string_view kSharingWork = "the sharing out of matrices";
constexpr std::string_view kForWorkers = "for the other ranks' matrices";

const Shard& shard_of(const at::Tensor& tensor) { return ShardedStorage::of(tensor)->shard(); }

void await_workers(Runtime& runtime, Transfer& transfer) {
  runtime.lock.while_waiting([&] { runtime.channel.await(transfer, kForWorkers); });
}

}  // namespace

int64_t count_workers(c10::ArrayRef<at::Tensor> tensors, bool is_willing) {
  const ShardedStorage* first = tensors.empty() ? nullptr : ShardedStorage::of(tensors[0]);
  if (first == nullptr || first->context().size() == 1 || !first->context().in_lockstep()) {
    return 0;
  }
  ShardingContext& context = first->context();
  const c10::Device device = first->device();
  const auto suits = [&](const at::Tensor& tensor) {
    const ShardedStorage* storage = ShardedStorage::of(tensor);
    return is_whole_view(tensor) && &storage->context() == &context && !storage->is_private() &&
           tensor.device() == device && tensor.numel() > 0;
  };
  const bool may = is_willing && std::ranges::all_of(tensors, suits) &&
                   (device.is_cpu() || context.runtime().transports.find(device) != nullptr);
  return context.max_over_ranks(kSharingWork, may ? 0 : 1) == 0 ? context.size() : 0;
}

std::optional<at::Tensor> gather_to_workers(c10::ArrayRef<at::Tensor> round) {
  Runtime& runtime = Runtime::of(*ShardedStorage::of(round[0]));
  const auto held = runtime.lock_to_write();
  const NoDispatchGuard hidden;
  runtime.fences.agree(kSharingWork, round.size());
  Channel& row = runtime.channel;
  Exchange exchange(row);
  at::Tensor whole;
  for (int worker = 0; worker < std::ssize(round); ++worker) {
    const Shard& shard = shard_of(round[worker]);
    if (!shard.device.is_cpu() || worker == row.rank()) {
      ++shard.counters->gathers;
      ++shard.counters->planned_gathers;
      shard.counters->received_bytes += shard.whole_bytes() - span_of(shard.data()).size;
    }
    if (!shard.device.is_cpu()) {
      // A device's transports can only give every rank the whole.
      const at::Tensor gathered =
          gather_to_all(runtime, shard.device, shard.layout, shard.data(), kForWorkers);
      whole = worker == row.rank() ? gathered : whole;
    } else if (worker != row.rank()) {
      exchange.keep(shard.data());
      exchange.send(worker, tags::kWork, span_of(shard.data()));
    } else {
      exchange.keep(whole = allocate_elements(shard.layout.numel(), shard.dtype, at::kCPU, false));
      const auto place = [&](int rank) {
        return shard.part_of(span_of(whole).data, rank, shard.dtype);
      };
      copy_bytes(place(worker).data, span_of(shard.data()), at::kCPU);
      for (const int peer : row.peers()) {
        exchange.receive(peer, tags::kWork, place(peer));
      }
    }
  }
  await_workers(runtime, exchange);
  if (!whole.defined()) {
    return std::nullopt;
  }
  const at::Tensor& own = round[row.rank()];
  return to_memory_order(whole, shard_of(own).layout).as_strided(own.sizes(), own.strides());
}

std::vector<at::Tensor> scatter_from_workers(c10::ArrayRef<at::Tensor> round,
                                             const std::optional<at::Tensor>& own) {
  Runtime& runtime = Runtime::of(*ShardedStorage::of(round[0]));
  const auto held = runtime.lock_to_write();
  const NoDispatchGuard hidden;
  runtime.fences.agree(kSharingWork, round.size());
  Channel& row = runtime.channel;
  Exchange exchange(row);
  std::vector<at::Tensor> parts;
  for (int worker = 0; worker < std::ssize(round); ++worker) {
    const Shard& shard = shard_of(round[worker]);
    const ChunkLayout& layout = shard.layout;
    const at::Tensor& part = parts.emplace_back(
        allocate_elements(layout.length(row.rank()), shard.dtype, shard.device, shard.offloaded));
    const bool is_own = own && worker == row.rank();
    at::Tensor whole = part.narrow(0, 0, 0);
    if (is_own) {
      whole = to_shard_order(flatten_like(own->to(shard.dtype), round[worker]), layout);
    }
    if (!shard.device.is_cpu()) {
      const ChunkLayout on_worker({layout.numel()}, {1}, {0, {worker}}, row.size());
      whole = gather_to_all(runtime, shard.device, on_worker, whole, kForWorkers);
      if (shard.offloaded) {
        runtime.lock.while_waiting(
            [&] { row.await_on_host(mark_stream(shard.device), kForWorkers); });
      }
    } else if (is_own) {
      exchange.keep(whole);
      for (const int peer : row.peers()) {
        const Span theirs = shard.part_of(span_of(whole).data, peer, shard.dtype);
        exchange.send(peer, tags::kWork, theirs);
      }
    } else {
      exchange.keep(part);
      exchange.receive(worker, tags::kWork, span_of(part));
      continue;
    }
    part.copy_(whole.narrow(0, layout.begin(row.rank()), part.numel()));
  }
  await_workers(runtime, exchange);
  for (size_t index = 0; index < parts.size(); ++index) {
    parts[index] = from_local(parts[index], round[index], kSharingWork, OperandHashes(), 0);
  }
  return parts;
}

}  // namespace lazyshard
