#include "csrc/runtime/reduce/row_gradients.h"

#include <ATen/Dispatch.h>
#include <ATen/OpMathType.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>

#include "csrc/control/agreement.h"
#include "csrc/control/exchange.h"
#include "csrc/runtime/reduce/forward_casts.h"
#include "csrc/runtime/runtime.h"
#include "csrc/tensor/geometry.h"

namespace lazyshard {
namespace {

constexpr int64_t kSmallestTable = int64_t{1} << 20U;
constexpr std::string_view kAveragingRows = "for the other ranks' gradients";

bool has_sparse_sums(c10::ScalarType dtype) {
  return dtype == at::kFloat || dtype == at::kDouble || dtype == at::kBFloat16;
}

bool may_go_in_rows(const Leaf& leaf) {
  const Shard* shard = leaf.shard.get();
  return shard != nullptr && !shard->offloaded && shard->whole_bytes() >= kSmallestTable &&
         leaf.tensor.dim() == 2 && leaf.tensor.is_contiguous() && !shard->layout.reorders() &&
         !leaf.is_wrapped() && !leaf.arrived && !leaf.steps_early &&
         has_sparse_sums(shard->dtype) && leaf.gradient.dtype == shard->dtype &&
         size_of(leaf.gradient.sent_as()) <= shard->itemsize();
}

// Some rows of a table, in ascending order.
struct SomeRows {
  std::span<const int64_t> numbers;
  const std::byte* values = nullptr;
};

// Those of which `rank` has any element.
SomeRows rows_for(const SomeRows& all, const Shard& table, int64_t width, int rank) {
  const int64_t begin = table.layout.begin(rank);
  const int64_t end = begin + table.layout.length(rank);
  const auto first = std::ranges::lower_bound(all.numbers, begin / width);
  const auto last = std::ranges::lower_bound(all.numbers, begin < end ? (end - 1) / width + 1 : 0);
  return {{first, std::max(first, last)},
          all.values + (first - all.numbers.begin()) * width * table.itemsize()};
}

void add_rows(const at::Tensor& out, int64_t begin, const SomeRows& rows, int64_t width,
              int ranks) {
  AT_DISPATCH_FLOATING_TYPES_AND(at::kBFloat16, out.scalar_type(), "adding rows", [&] {
    using Sum = at::opmath_type<scalar_t>;
    const Sum scale = Sum(1) / static_cast<Sum>(ranks);
    auto* sums = reinterpret_cast<scalar_t*>(span_of(out).data);
    const auto* values = reinterpret_cast<const scalar_t*>(rows.values);
    for (const int64_t number : rows.numbers) {
      const int64_t start = number * width - begin;
      const int64_t end = std::min(start + width, out.numel());
      for (int64_t index = std::max<int64_t>(start, 0); index < end; ++index) {
        const Sum term = static_cast<Sum>(values[index - start]) * scale;
        sums[index] = static_cast<scalar_t>(static_cast<Sum>(sums[index]) + term);
      }
      values += width;
    }
  });
}

void send_to_owners(Channel& channel, const Gradient& gradient, const RowSum& terms) {
  const Shard& table = *gradient.parameter;
  const int64_t row_bytes = gradient.row_width * table.itemsize();
  at::Tensor numbers;
  at::Tensor values;
  SomeRows own;
  if (terms.defined()) {
    const std::array sizes{table.layout.numel() / gradient.row_width, gradient.row_width};
    const at::Tensor rows =
        at::_sparse_coo_tensor_unsafe(terms.numbers.unsqueeze(0), terms.values, sizes,
                                      terms.values.options().layout(at::kSparse))
            .coalesce();
    numbers = rows.indices().contiguous();
    values = rows.values().contiguous();
    own = {{numbers.const_data_ptr<int64_t>(), static_cast<size_t>(numbers.numel())},
           span_of(values).data};
  }
  const auto bytes_of = [](const void* data, int64_t size) {
    return Span{static_cast<std::byte*>(const_cast<void*>(data)), size};
  };

  std::vector<at::Tensor> memory;  // An exchange frees its own scratch when it is done.
  const auto room_in = [&](Exchange& exchange, int64_t size) {
    exchange.keep(memory.emplace_back(allocate_bytes(size, at::kCPU)));
    return span_of(memory.back()).data;
  };

  Exchange counting(channel);
  auto* sent = reinterpret_cast<int64_t*>(room_in(counting, int64_t{16} * channel.size()));
  int64_t* got = sent + channel.size();
  std::vector<SomeRows> rows(channel.size());  // For each rank, and then from each.
  for (int rank = 0; rank < channel.size(); ++rank) {
    rows[rank] = rows_for(own, table, gradient.row_width, rank);
    sent[rank] = std::ssize(rows[rank].numbers);
  }
  for (const int peer : channel.peers()) {
    counting.receive(peer, tags::kReduce, bytes_of(&got[peer], 8));
    counting.send(peer, tags::kReduce, bytes_of(&sent[peer], 8));
  }
  channel.await(counting, kAveragingRows);

  Exchange exchange(channel);
  exchange.keep(numbers);
  exchange.keep(values);
  for (const int peer : channel.peers()) {
    const auto spans_of = [&](const SomeRows& some) {
      const int64_t count = std::ssize(some.numbers);
      return std::array{bytes_of(some.numbers.data(), 8 * count),
                        bytes_of(some.values, count * row_bytes)};
    };
    exchange.send(peer, tags::kReduce, spans_of(rows[peer]));
    const auto count = static_cast<size_t>(got[peer]);
    rows[peer] = {{reinterpret_cast<const int64_t*>(room_in(exchange, 8 * got[peer])), count},
                  room_in(exchange, got[peer] * row_bytes)};
    exchange.receive(peer, tags::kReduce, spans_of(rows[peer]));
  }
  channel.await(exchange, kAveragingRows);

  if (gradient.out.defined()) {
    for (const SomeRows& some : rows) {
      add_rows(gradient.out, table.layout.begin(channel.rank()), some, gradient.row_width,
               channel.size());
    }
  }
}

// Every rank's `own`, which may be undefined, each padded with zeros to `count` elements.
at::Tensor gather_padded(Runtime& runtime, const Gradient& gradient, const at::Tensor& own,
                         int64_t count, c10::ScalarType dtype) {
  const c10::Device device = gradient.parameter->device;
  const at::Tensor mine = allocate_elements(count, dtype, device, /*offloaded=*/false).zero_();
  if (own.defined()) {
    mine.narrow(0, 0, own.numel()).copy_(own.reshape(-1));
  }
  const ChunkLayout layout(count * runtime.channel.size(), runtime.channel.size());
  const at::Tensor all = allocate_bytes(layout.numel() * size_of(dtype), device);
  const std::lock_guard held(runtime.lock);
  const TransferPtr transfer = gradient.transport->all_gather({{layout, mine, 0, dtype}}, all);
  runtime.lock.while_waiting([&] { runtime.channel.await(*transfer, kAveragingRows); });
  return all.view(dtype);
}

void gather_and_pick(Runtime& runtime, const Gradient& gradient, const RowSum& own,
                     bool has_given_up) {
  constexpr int64_t kGivenUp = INT64_MAX;  // It may have no memory for the others' rows.
  Channel& channel = runtime.channel;
  const int64_t width = gradient.row_width;
  int64_t most = own.defined() ? own.numbers.numel() : 0;
  most = has_given_up ? kGivenUp : most;
  all_reduce<int64_t>(channel, {&most, 1}, std::ranges::max, kAveragingRows);
  if (most == 0 || most == kGivenUp) {
    return;
  }
  const RowSum all{
      gather_padded(runtime, gradient, own.numbers, most, at::kLong),
      gather_padded(runtime, gradient, own.values, most * width, gradient.dtype).view({-1, width})};
  if (!gradient.out.defined() || gradient.out.numel() == 0) {
    return;
  }
  const auto [first, skipped] = std::div(gradient.parameter->layout.begin(channel.rank()), width);
  const int64_t count = round_up(skipped + gradient.out.numel(), width) / width;
  all.numbers.sub_(first).clamp_(-1, count).remainder_(count + 1);  // The others' become `count`.
  record_current_stream(gradient.out);
  gradient.out.add_(all.to_dense(count).view(-1).narrow(0, skipped, gradient.out.numel()),
                    1.0 / channel.size());
}

}  // namespace

void propose_rows(Runtime& runtime, std::span<Leaf> leaves, const Nodes& graph) {
  if (runtime.mesh.is_replicated() || compat::has_dispatch_mode()) {
    return;
  }
  struct Table {
    Leaf* leaf;
    int64_t room;  // For more elements of its gradient.
    bool has_other_uses = false;
  };
  ska::flat_hash_map<const torch::autograd::Node*, Table> tables;  // By accumulator.
  for (Leaf& leaf : leaves) {
    if (may_go_in_rows(leaf)) {
      leaf.takes_rows = leaf.gradient.in_rows = !leaf.gradient.awaited;
      leaf.gradient.row_width = leaf.tensor.size(1);
      if (const auto accumulator = compat::existing_grad_accumulator(leaf.tensor);
          accumulator && accumulator->tensor_pre_hooks().empty()) {
        // What a device gathers is to be at most half the table.
        const int64_t share = std::max<int64_t>(
            RowUse::kShare, leaf.tensor.is_cpu() ? 0 : 2 * runtime.channel.size());
        tables.emplace(accumulator.get(), Table{&leaf, leaf.tensor.numel() / share});
      }
    }
  }
  for (auto node = graph.begin(); !tables.empty() && node != graph.end(); ++node) {
    auto& user = const_cast<torch::autograd::Node&>(**node);
    if (&past_forward_cast(user) != &user) {
      continue;
    }
    for (const torch::autograd::Edge& edge : user.next_edges()) {
      const auto found = tables.find(edge.function ? &past_forward_cast(*edge.function) : nullptr);
      if (found != tables.end()) {
        auto& [leaf, room, has_other_uses] = found->second;
        const bool is_lookup = compat::is_lookup(user);
        room -= is_lookup ? compat::count_incoming_elements(user) : 0;
        has_other_uses = has_other_uses || !is_lookup;
        leaf->takes_rows = room >= 0;
        leaf->gradient.in_rows = room >= 0 && !has_other_uses;
      }
    }
  }
}

void average_rows(Runtime& runtime, Gradient& gradient, bool has_given_up) {
  RowSum rows = std::exchange(gradient.rows, {});
  if (rows.defined()) {
    rows.record_stream();
    rows.values = rows.values.to(gradient.dtype);
  }
  if (gradient.parameter->device.is_cpu()) {
    send_to_owners(runtime.channel, gradient, rows);
  } else {
    gather_and_pick(runtime, gradient, rows, has_given_up);
  }
}

}  // namespace lazyshard
