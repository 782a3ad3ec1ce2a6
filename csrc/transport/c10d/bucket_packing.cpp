#include "csrc/transport/c10d/bucket_packing.h"

#include "csrc/device/fast_paths.h"

namespace lazyshard {
namespace {

void pack_slice(const GradSlice& slice, const at::Tensor& columns, double scale) {
  const ChunkLayout& layout = slice.layout;
  const auto pack_rows = [&](const at::Tensor& to, int first_rank) {
    const int64_t offset = slice.dense.storage_offset() + layout.begin(first_rank) + slice.begin;
    scale_into(to, slice.dense.as_strided(to.sizes(), {layout.chunk(), 1}, offset), scale);
  };
  int full = 0;  // How many leading ranks have the whole range, in order.
  while (slice.dense.defined() && full < layout.ranks() && layout.place(full) == full &&
         slice.length_on(full) == slice.length) {
    ++full;
  }
  if (full > 0) {
    pack_rows(columns.narrow(0, 0, full), 0);
  }
  if (full < layout.ranks()) {
    columns.narrow(0, full, layout.ranks() - full).zero_();
  }
  for (int rank = full; slice.dense.defined() && rank < layout.ranks(); ++rank) {
    if (const int64_t length = slice.length_on(rank); length > 0) {
      pack_rows(columns.narrow(0, rank, 1).narrow(1, 0, length), rank);
    }
  }
}

}  // namespace

PackedRange packed_range(const GradSlice& slice, int64_t column) {
  const int64_t numel = slice.dense.defined() ? slice.layout.numel() : 0;
  return {numel, slice.layout.chunk(), slice.begin, slice.length, column};
}

void pack(std::span<const GradSlice> slices, const at::Tensor& bucket, double scale) {
  std::vector<PackedGradient> gradients;
  int64_t column = 0;
  for (const GradSlice& slice : slices) {
    gradients.push_back({slice.dense, packed_range(slice, column)});
    column += slice.length;
  }
  const auto is_regular = [](const GradSlice& slice) { return slice.layout.is_in_rank_order(); };
  if (!std::ranges::all_of(slices, is_regular) || !try_fused_pack(gradients, bucket, scale)) {
    for (size_t index = 0; index < slices.size(); ++index) {
      const PackedRange& range = gradients[index].range;
      pack_slice(slices[index], bucket.narrow(1, range.column, range.length), scale);
    }
  }
}

void unpack(std::span<const GradSlice> slices, const at::Tensor& sums, int rank) {
  int64_t column = 0;
  for (const GradSlice& slice : slices) {
    if (slice.out.defined()) {
      const at::Tensor mean = sums.narrow(0, column, slice.length_on(rank));
      const at::Tensor out = slice.out_on(rank);
      if (slice.accumulate) {
        out.add_(mean);
      } else {
        out.copy_(mean, /*non_blocking=*/true);
      }
    }
    column += slice.length;
  }
}

}  // namespace lazyshard
