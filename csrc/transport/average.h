#pragma once

#include "csrc/transport/collectives.h"

namespace lazyshard {

// Writes, or adds, the mean of every rank's contribution to this rank's range of `piece.out`, in
// one pass over host memory. `sources` is in rank order, which fixes the rounding; null counts as
// zero.
void average_into(const Piece& piece, int rank, std::span<const std::byte* const> sources);

// Where each piece's range for `rank` lies in a packed buffer, and last the buffer's size.
std::vector<int64_t> piece_offsets(std::span<const Piece> pieces, int rank);

}  // namespace lazyshard
