#include "csrc/runtime/norms.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>

#include <bit>

#include "csrc/compat/foreach.h"
#include "csrc/runtime/runtime.h"
#include "csrc/store/norms.h"
#include "csrc/util/hash.h"

namespace lazyshard {
namespace {

// Null unless all the shards are real numbers on one device, which has a transport.
Transport* transport_for_norms(Runtime& runtime, StoredShards shards) {
  const c10::Device device = shards.front()->device;
  const auto suits = [&](const StoredShard* shard) {
    return shard->device == device && !shard->offloaded && c10::isFloatingType(shard->dtype) &&
           shard->itemsize() > 1;
  };
  return !device.is_cpu() && std::ranges::all_of(shards, suits) ? runtime.transports.find(device)
                                                                : nullptr;
}

// This rank's, as one vector.
at::Tensor partial_norms(StoredShards shards, double order) {
  c10::ScalarType dtype = at::kFloat;
  std::vector<at::Tensor> parts;
  for (const StoredShard* shard : shards) {
    dtype = c10::promoteTypes(dtype, shard->dtype);
    if (shard->data().numel() > 0) {
      parts.push_back(shard->data());
    }
  }
  const std::vector<at::Tensor> found = compat::norm_of_each(parts, order, dtype);
  std::vector<at::Tensor> norms;
  auto next = found.begin();
  for (const StoredShard* shard : shards) {
    norms.push_back(shard->data().numel() > 0 ? *next++
                                              : partial_norm(shard->data(), order).to(dtype));
  }
  return at::stack(norms);
}

// With a `subject` it is an offer, and gives nothing if that is declined.
std::vector<Statistic> gather_norms(Runtime& runtime, Transport& transport, StoredShards shards,
                                    double order, std::optional<uint64_t> subject) {
  at::Tensor norms = partial_norms(shards, order);
  if (const int ranks = runtime.channel.size(); ranks > 1) {
    const at::Tensor all = allocate_bytes(ranks * span_of(norms).size, norms.device());
    const std::vector<GatherPart> parts{
        {ChunkLayout(ranks * norms.numel(), ranks), norms, 0, norms.scalar_type()}};
    const TransferPtr transfer =
        subject ? transport.offer_gather({*subject}, parts, all) : transport.all_gather(parts, all);
    if (transfer) {
      runtime.lock.while_waiting(
          [&] { runtime.channel.await(*transfer, "for the parts of a norm"); });
    }
    if (!transfer || transfer->was_declined()) {
      return {};
    }
    const at::Tensor rows = all.view(norms.scalar_type()).view({ranks, -1});
    norms = order == 0 ? rows.sum(0) : at::linalg_vector_norm(rows, order, 0);
  }
  const StreamPoint ready = mark_stream(norms.device());
  std::vector<Statistic> statistics;
  for (at::Tensor& norm : norms.unbind()) {
    statistics.push_back({0, std::move(norm), ready});
  }
  return statistics;
}

// The ranks can be in step only on the thread that holds the fences, and outside a backward.
std::vector<Statistic> try_norms_together(Runtime& runtime, StoredShards shards, double order) {
  Transport* const transport = transport_for_norms(runtime, shards);
  if (transport == nullptr || runtime.watchdog.failed() || is_in_signal_handler() ||
      runtime.epoch.phase == Phase::kBackward || !runtime.mesh.order().is_fence_thread()) {
    return {};
  }
  std::vector<ReadTarget> targets;
  for (StoredShard* shard : shards) {
    targets.push_back({shard, 0, shard->dtype});
  }
  const std::optional<uint64_t> subject = runtime.client.subject_of(targets);
  if (!subject) {
    return {};
  }
  return gather_norms(runtime, *transport, shards, order,
                      mix(*subject, std::bit_cast<uint64_t>(order)));
}

// Where a rank can copy the parameters by itself, it need not wait to learn what the others want.
std::vector<Statistic> try_norms_alone(Runtime& runtime, std::span<Shard* const> shards,
                                       double order) {
  std::vector<Statistic> norms;
  if (std::ranges::all_of(shards,
                          [&](const Shard* shard) { return runtime.gathers.can_pull(*shard); })) {
    for (Shard* shard : shards) {
      const at::Tensor whole = runtime.gathers.read_alone(*shard, /*keeps=*/false);
      norms.push_back(
          {0, partial_norm(whole.view(shard->dtype), order), mark_stream(shard->device)});
    }
  }
  return norms;
}

std::vector<Statistic> on_host(const std::vector<double>& norms) {
  std::vector<Statistic> statistics(norms.size());
  for (size_t index = 0; index < norms.size(); ++index) {
    statistics[index].on_host = norms[index];
  }
  return statistics;
}

}  // namespace

std::vector<Statistic> read_norms(Runtime& runtime, std::span<Shard* const> shards, double order) {
  const auto is_known = [&](const Shard* shard) { return order == 2 && shard->norm(); };
  std::vector<Shard*> unknown;
  std::vector<std::optional<Statistic>> known;
  for (Shard* shard : shards) {
    if (!known.emplace_back(is_known(shard) ? shard->norm() : std::nullopt)) {
      unknown.push_back(shard);
    }
  }
  std::vector<Statistic> answers = try_norms_alone(runtime, unknown, order);
  if (answers.empty() && !unknown.empty()) {
    answers = try_norms_together(runtime, std::vector<StoredShard*>(unknown.begin(), unknown.end()),
                                 order);
  }
  if (answers.empty()) {
    answers = on_host(runtime.gathers.request_norms(unknown, order));
  }
  std::vector<Statistic> norms;
  norms.reserve(known.size());
  auto answer = answers.begin();
  for (const std::optional<Statistic>& norm : known) {
    norms.push_back(norm ? *norm : *answer++);
  }
  return norms;
}

std::vector<Statistic> reduce_norms(Runtime& runtime, StoredShards shards, double order) {
  Transport* const transport = transport_for_norms(runtime, shards);
  return transport != nullptr ? gather_norms(runtime, *transport, shards, order, std::nullopt)
                              : on_host(all_reduce_norms(runtime.channel, shards, order));
}

}  // namespace lazyshard
