#include "dispatch/rows.h"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/tensor.h>

#include "csrc/device/no_dispatch_guard.h"
#include "csrc/runtime/cast_storage.h"
#include "csrc/runtime/gather/row_use.h"
#include "csrc/tensor/geometry.h"

namespace lazyshard {
namespace {

using Rows = std::vector<int64_t>;  // Ascending.

// How many elements of the storage lie between its first and its last, from dimension `from` on.
int64_t extent_of(const at::Tensor& tensor, int64_t from) {
  int64_t extent = 1;
  for (int64_t dim = from; dim < tensor.dim(); ++dim) {
    extent += (tensor.size(dim) - 1) * tensor.stride(dim);
  }
  return extent;
}

at::Tensor read(const at::Tensor& lazy, c10::ArrayRef<ElementRange> ranges) {
  ShardedStorage& source = *source_of(lazy);
  return source.context().read_rows(source, ranges, lazy.scalar_type());
}

at::Tensor read_view(const at::Tensor& view) {
  const int64_t extent = extent_of(view, 0);
  if (extent * RowUse::kShare >= source_of(view)->meta().layout.numel()) {
    return {};
  }
  const at::Tensor flat = read(view, {{view.storage_offset(), extent}});
  return flat.defined() ? flat.as_strided(view.sizes(), view.strides()) : flat;
}

at::Tensor read_rows(const at::Tensor& table, const Rows& rows) {
  const int64_t extent = extent_of(table, 1);
  if (rows.empty() || extent > table.stride(0)) {
    return {};
  }
  std::vector<ElementRange> ranges;
  for (const int64_t row : rows) {
    const int64_t begin = table.storage_offset() + row * table.stride(0);
    if (ranges.empty() || ranges.back().begin + ranges.back().length != begin) {
      ranges.push_back({begin, 0});
    }
    ranges.back().length += extent;
  }
  const at::Tensor flat = read(table, ranges);
  std::vector<int64_t> sizes = table.sizes().vec();
  std::vector<int64_t> strides = table.strides().vec();
  sizes[0] = std::ssize(rows);
  strides[0] = extent;
  return flat.defined() ? flat.as_strided(sizes, strides) : flat;
}

// Empty unless the host can see them, without waiting for a device.
std::vector<int64_t> values_of(const at::Tensor& picks) {
  if (!picks.defined() || !picks.is_cpu() || !is_ordinary(picks) || source_of(picks) != nullptr ||
      (picks.scalar_type() != at::kLong && picks.scalar_type() != at::kInt)) {
    return {};
  }
  const at::Tensor longs = picks.to(at::kLong).contiguous();
  return {longs.const_data_ptr<int64_t>(), longs.const_data_ptr<int64_t>() + longs.numel()};
}

// Indices that the kernel would refuse are left for it to.
at::Tensor look_up(const Call& call, const at::Tensor& table, at::Tensor& picks) {
  const c10::IValue dim = call.named("dim");
  if ((dim.isInt() && dim.toInt() != 0 && dim.toInt() != -table.dim()) || takes_maxima(call)) {
    return {};
  }
  std::vector<int64_t> indices = values_of(picks);
  const bool wraps = call.rule.name == "aten::index";
  for (int64_t& index : indices) {
    index += wraps && index < 0 ? table.size(0) : 0;
    if (index < 0 || index >= table.size(0)) {
      return {};
    }
  }
  Rows rows = indices;
  std::ranges::sort(rows);
  rows.erase(std::unique(rows.begin(), rows.end()), rows.end());
  at::Tensor compact = read_rows(table, rows);
  if (!compact.defined()) {
    return {};
  }
  const auto place_of = [&](int64_t row) -> int64_t {
    const auto found = std::ranges::lower_bound(rows, row);
    return found != rows.end() && *found == row ? found - rows.begin() : -1;
  };
  std::ranges::transform(indices, indices.begin(), place_of);
  picks = at::empty_like(picks).copy_(at::tensor(indices, at::kLong).view(picks.sizes()));
  if (const std::optional<size_t> padding = call.rule.find("padding_idx")) {
    call.argument(*padding) = place_of(call.argument(*padding).toInt());
  }
  return compact;
}

// The groups that have no rows of the other operand drop out, with their matrices.
at::Tensor look_up_groups(const Call& call, const at::Tensor& table, at::Tensor& picks) {
  const std::vector<int64_t> ends = values_of(picks);
  if (call.argument(0).toTensor().dim() != 2 || table.dim() != 3 || !call.named("bias").isNone() ||
      std::ssize(ends) != table.size(0) || picks.dim() != 1 || !std::ranges::is_sorted(ends) ||
      ends.front() < 0) {
    return {};
  }
  Rows rows;
  std::vector<int64_t> kept;
  for (int64_t row = 0; row < std::ssize(ends); ++row) {
    if (ends[row] > (kept.empty() ? 0 : kept.back())) {
      rows.push_back(row);
      kept.push_back(ends[row]);
    }
  }
  at::Tensor compact = read_rows(table, rows);
  picks = at::tensor(kept, at::kLong).to(picks.scalar_type());
  return compact;
}

// `index` has a list, with an entry for each dimension.
at::Tensor try_lookup(const Call& call, const Lookup& lookup, const at::Tensor& table) {
  c10::IValue& argument = call.argument(lookup.picks);
  const bool is_listed = argument.isList() && argument.toListRef().size() == 1;
  const c10::IValue& given = is_listed ? argument.toListRef()[0] : argument;
  if (!given.isTensor() || table.dim() == 0) {
    return {};
  }
  at::Tensor picks = given.toTensor();
  at::Tensor compact = lookup.by == Lookup::By::kIndices ? look_up(call, table, picks)
                                                         : look_up_groups(call, table, picks);
  if (compact.defined()) {
    argument = map_tensors(argument, [&](const at::Tensor& /*old*/) { return picks; });
  }
  return compact;
}

// Not one that shows its storage as another dtype, or with a lazy sign.
bool has_rows(const at::Tensor& tensor) {
  ShardedStorage* source = source_of(tensor);
  if (source == nullptr || tensor.numel() == 0 || tensor.is_conj() || tensor.is_neg()) {
    return false;
  }
  const CastStorage* cast = CastStorage::of(tensor);
  return tensor.scalar_type() == (cast != nullptr ? cast->dtype : source->meta().dtype) &&
         source->meta().whole_bytes() > RowUse::kSmallest &&
         source->context().may_read_rows(*source);
}

}  // namespace

std::vector<std::shared_ptr<ShardingContext>> replace_with_rows(const Call& call) {
  const NoDispatchGuard hidden;
  std::vector<std::shared_ptr<ShardingContext>> contexts;
  for (const TensorArgument& spec : call.rule.tensors) {
    c10::IValue& argument = call.argument(spec.index);
    if (spec.written || !argument.isTensor() || !has_rows(argument.toTensor())) {
      continue;
    }
    const at::Tensor lazy = argument.toTensor();
    const std::optional<Lookup>& lookup = call.rule.lookup;
    const bool is_table = lookup && lookup->table == spec.index;
    if (at::Tensor rows = is_table ? try_lookup(call, *lookup, lazy) : read_view(lazy);
        rows.defined()) {
      argument = std::move(rows);
      if (!lazy.is_cpu()) {
        contexts.push_back(source_of(lazy)->context().shared_from_this());
      }
    }
  }
  return contexts;
}

}  // namespace lazyshard
