#pragma once

#include <span>

#include "csrc/device/packing.h"
#include "csrc/transport/grad_slice.h"

// A backend reduces one contiguous bucket, with a row for each rank.

namespace lazyshard {

// A slice's place in a bucket, from `column` on. Its chunks must be in rank order.
PackedRange packed_range(const GradSlice& slice, int64_t column);

// Scales each rank's range of each slice into that rank's row of `bucket`.
void pack(std::span<const GradSlice> slices, const at::Tensor& bucket, double scale);

// Moves this rank's sums to the gradients, which widens them if they traveled narrow.
void unpack(std::span<const GradSlice> slices, const at::Tensor& sums, int rank);

}  // namespace lazyshard
