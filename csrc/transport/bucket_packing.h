#pragma once

#include <span>

#include "csrc/control/device_transfer.h"
#include "csrc/device/packing.h"
#include "csrc/transport/grad_slice.h"

// A device reduces one contiguous bucket, with a row for each rank.

namespace lazyshard {

// A slice's place in a bucket, from `column` on. Its chunks must be in rank order.
PackedRange packed_range(const GradSlice& slice, int64_t column);

// How many elements a row has, so that each starts aligned.
int64_t bucket_width(std::span<const GradSlice> slices);

// Scales each rank's range of each slice into that rank's row of `bucket`, and drops the dense
// gradients.
void pack(std::span<GradSlice> slices, const at::Tensor& bucket, double scale);

// Moves this rank's means to the gradients, which widens them if they traveled narrow. It runs on
// a side stream, and `origin` has started the reduction. Offloaded gradients may need `landings`.
TransferPtr unpack(const std::vector<GradSlice>& slices, const at::Tensor& means, int rank,
                   std::optional<c10::Stream> origin, BufferPool& landings);

}  // namespace lazyshard
