#pragma once

#include <span>

#include "csrc/transport/grad_slice.h"

namespace lazyshard {

// Writes, or adds, the mean of every rank's contribution to this rank's range of `slice.out`, in
// one pass over host memory. `sources` is in rank order, which fixes the rounding; null counts as
// zero.
void average_into(const GradSlice& slice, int rank, std::span<const std::byte* const> sources);

// Where each slice's range for `rank` lies in a packed buffer, and last the buffer's size.
std::vector<int64_t> slice_offsets(std::span<const GradSlice> slices, int rank);

}  // namespace lazyshard
