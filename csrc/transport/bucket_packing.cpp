#include "csrc/transport/bucket_packing.h"

#include "csrc/device/fast_paths.h"
#include "csrc/device/memory.h"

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

void move_means(std::span<const GradSlice> slices, const at::Tensor& means, int rank) {
  int64_t column = 0;
  for (const GradSlice& slice : slices) {
    if (slice.out.defined()) {
      const at::Tensor mean = means.narrow(0, column, slice.length_on(rank));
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

}  // namespace

PackedRange packed_range(const GradSlice& slice, int64_t column) {
  const int64_t numel = slice.dense.defined() ? slice.layout.numel() : 0;
  return {numel, slice.layout.chunk(), slice.begin, slice.length, column};
}

int64_t bucket_width(std::span<const GradSlice> slices) {
  int64_t width = 0;
  for (const GradSlice& slice : slices) {
    width += slice.length;
  }
  return round_up(width, kPackAlignment);
}

void pack(std::span<GradSlice> slices, const at::Tensor& bucket, double scale) {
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
  if (column < bucket.size(1)) {  // NCCL can be told to check for NaNs.
    bucket.slice(1, column).zero_();
  }
  for (GradSlice& slice : slices) {  // It costs nothing unless the backward has several streams.
    record_current_stream(std::exchange(slice.dense, {}));
  }
}

TransferPtr unpack(const std::vector<GradSlice>& slices, const at::Tensor& means, int rank,
                   std::optional<c10::Stream> origin, BufferPool& landings) {
  const auto is_offloaded = [&](const GradSlice& slice) {
    return slice.out.defined() && slice.out.device() != means.device();
  };
  const auto needs_the_host = [&](const GradSlice& slice) {
    return is_offloaded(slice) && (slice.accumulate || slice.out.dtype() != means.dtype());
  };
  if (std::ranges::none_of(slices, needs_the_host)) {
    move_means(slices, means, rank);
    auto transfer = std::make_unique<DeviceTransfer>(origin, mark_stream(means.device()));
    if (std::ranges::any_of(slices, is_offloaded)) {
      transfer->end_on_host();
    }
    return transfer;
  }
  const at::Tensor memory = landings.take(span_of(means).size);
  const at::Tensor landing = memory.narrow(0, 0, span_of(means).size).view(means.scalar_type());
  landing.copy_(means, /*non_blocking=*/true);
  auto transfer = std::make_unique<DeviceTransfer>(origin, mark_stream(means.device()));
  transfer->end_on_host([slices, memory, landing, rank] { move_means(slices, landing, rank); });
  return transfer;
}

}  // namespace lazyshard
