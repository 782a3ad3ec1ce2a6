#include "csrc/runtime/reduce/row_gradients.h"

#include <ATen/Dispatch.h>

#include "csrc/control/agreement.h"
#include "csrc/control/exchange.h"
#include "csrc/runtime/gather/gather_to_all.h"
#include "csrc/runtime/reduce/forward_casts.h"
#include "csrc/runtime/runtime.h"
#include "csrc/tensor/geometry.h"

namespace lazyshard {
namespace {

constexpr int64_t kSmallestTable = int64_t{1} << 20U;
constexpr std::string_view kAveragingRows = "for the other ranks' gradients";

bool has_sums(c10::ScalarType dtype) {
  return dtype == at::kFloat || dtype == at::kDouble || dtype == at::kBFloat16 ||
         dtype == at::kHalf;
}

bool may_go_in_rows(const Leaf& leaf) {
  const Shard* shard = leaf.shard.get();
  return shard != nullptr && shard->whole_bytes() >= kSmallestTable && leaf.tensor.dim() == 2 &&
         leaf.tensor.is_contiguous() && !shard->layout.reorders() && !leaf.is_wrapped() &&
         !leaf.arrived && has_sums(shard->dtype) && has_sums(leaf.gradient.dtype) &&
         (leaf.gradient.dtype == shard->dtype || leaf.variable.grad_dtype());
}

bool adds_up_on_host(const Shard& table) { return table.device.is_cpu() || table.offloaded; }

// In which a device gathers rows and adds them up. A sum could leave float16's range.
c10::ScalarType sum_dtype(const Gradient& gradient) {
  const c10::ScalarType widest = c10::promoteTypes(
      gradient.parameter->dtype, c10::promoteTypes(gradient.dtype, gradient.sent_as()));
  return widest == at::kHalf ? at::kFloat : widest;
}

// How many rows a rank may have. What a device gathers is to be at most half the table.
int64_t most_rows(const Leaf& leaf, int ranks) {
  const int64_t widening = size_of(sum_dtype(leaf.gradient)) / leaf.shard->itemsize();
  const int64_t share = adds_up_on_host(*leaf.shard) ? 0 : 2 * ranks * widening;
  return leaf.tensor.size(0) / std::max(RowUse::kShare, share);
}

// Some rows of a table, in ascending order.
struct SomeRows {
  std::span<const int64_t> numbers;
  const std::byte* values = nullptr;
};

// Those of which `rank` has any element.
SomeRows rows_for(const SomeRows& all, const Gradient& gradient, int rank) {
  const ChunkLayout& layout = gradient.parameter->layout;
  const int64_t width = gradient.row_width;
  const int64_t begin = layout.begin(rank);
  const int64_t end = begin + layout.length(rank);
  const auto first = std::ranges::lower_bound(all.numbers, begin / width);
  const auto last = std::ranges::lower_bound(all.numbers, begin < end ? (end - 1) / width + 1 : 0);
  return {{first, std::max(first, last)},
          all.values + (first - all.numbers.begin()) * width * size_of(gradient.dtype)};
}

// Merges the ranks' rows, so that each element is rounded once. `out` starts at element `begin`.
template <typename T>
void add_mean(std::span<T> out, int64_t begin, std::vector<SomeRows> ranks, int64_t width) {
  const auto next_of = [](const SomeRows& rows) {
    return rows.numbers.empty() ? INT64_MAX : rows.numbers.front();
  };
  const auto next = [&] { return next_of(std::ranges::min(ranks, {}, next_of)); };
  const double scale = 1.0 / static_cast<double>(ranks.size());
  std::vector<double> sums(width);
  for (int64_t number = next(); number != INT64_MAX; number = next()) {
    std::ranges::fill(sums, 0);
    for (SomeRows& rows : ranks) {
      if (next_of(rows) == number) {
        std::transform(sums.begin(), sums.end(), reinterpret_cast<const T*>(rows.values),
                       sums.begin(), [](double sum, T term) { return sum + double{term}; });
        rows = {rows.numbers.subspan(1), rows.values + width * sizeof(T)};
      }
    }
    const int64_t start = number * width - begin;
    const int64_t end = std::min(start + width, std::ssize(out));
    for (int64_t index = std::max<int64_t>(start, 0); index < end; ++index) {
      out[index] = static_cast<T>(double{out[index]} + sums[index - start] * scale);
    }
  }
}

void send_to_owners(Channel& channel, const Gradient& gradient, RowSum terms) {
  const int64_t row_bytes = gradient.row_width * size_of(gradient.dtype);
  SomeRows own;
  if (terms.defined()) {
    terms = RowSum{terms.numbers.cpu(), terms.values.cpu()}.widen(gradient.dtype).coalesce();
    terms.values = terms.values.to(gradient.dtype);
    own = {{terms.numbers.const_data_ptr<int64_t>(), static_cast<size_t>(terms.numbers.numel())},
           span_of(terms.values).data};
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
    rows[rank] = rows_for(own, gradient, rank);
    sent[rank] = std::ssize(rows[rank].numbers);
  }
  for (const int peer : channel.peers()) {
    counting.receive(peer, tags::kReduce, bytes_of(&got[peer], 8));
    counting.send(peer, tags::kReduce, bytes_of(&sent[peer], 8));
  }
  channel.await(counting, kAveragingRows);

  Exchange exchange(channel);
  exchange.keep(terms.numbers);
  exchange.keep(terms.values);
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

  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, gradient.dtype, "adding rows", [&] {
    const std::span out(reinterpret_cast<scalar_t*>(span_of(gradient.out).data),
                        gradient.out.numel());
    add_mean(out, gradient.parameter->layout.begin(channel.rank()), rows, gradient.row_width);
  });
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
  const std::lock_guard held(runtime.lock);
  return gather_to_all(runtime, device, layout, mine, kAveragingRows);
}

void gather_and_pick(Runtime& runtime, const Gradient& gradient, const RowSum& own) {
  Channel& channel = runtime.channel;
  const int64_t width = gradient.row_width;
  int64_t most = own.defined() ? own.numbers.numel() : 0;
  all_reduce<int64_t>(channel, {&most, 1}, std::ranges::max, kAveragingRows);
  if (most == 0) {
    return;
  }
  const RowSum all{gather_padded(runtime, gradient, own.numbers, most, at::kLong),
                   gather_padded(runtime, gradient, own.values, most * width, sum_dtype(gradient))
                       .view({-1, width})};
  if (gradient.out.numel() == 0) {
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
  if (compat::has_dispatch_mode()) {
    return;
  }
  struct Table {
    Leaf* leaf;
    int64_t room;  // For more rows.
    bool has_other_uses = false;
  };
  ska::flat_hash_map<const torch::autograd::Node*, Table> tables;  // By accumulator.
  for (Leaf& leaf : leaves) {
    if (may_go_in_rows(leaf)) {
      leaf.takes_rows = leaf.gradient.in_rows = !leaf.gradient.awaited;
      leaf.gradient.row_width = leaf.tensor.size(1);
      if (const auto accumulator = compat::existing_grad_accumulator(leaf.tensor);
          accumulator && accumulator->tensor_pre_hooks().empty()) {
        tables.emplace(accumulator.get(), Table{&leaf, most_rows(leaf, runtime.channel.size())});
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
        if (is_lookup) {  // An `index_select` of columns gives all the rows.
          room -= compat::is_bag_lookup(user) ? leaf->shard->bags.largest()
                                              : compat::count_incoming_rows(user);
        }
        has_other_uses = has_other_uses || !is_lookup;
        leaf->takes_rows = room >= 0;
        leaf->gradient.in_rows = room >= 0 && !has_other_uses;
      }
    }
  }
}

void scatter_rows(Runtime& runtime, Gradient& gradient) {
  const Shard& table = *gradient.parameter;
  RowSum rows = RowSum::join(std::exchange(gradient.rows, {}));
  if (adds_up_on_host(table)) {
    runtime.channel.await_on_host(mark_stream(table.device), "for its device");
    send_to_owners(runtime.channel, gradient, std::move(rows));
  } else {
    gather_and_pick(runtime, gradient, rows);
  }
}

}  // namespace lazyshard
