#pragma once

#include <span>

#include "csrc/transport/parcel.h"
#include "csrc/transport/transfer.h"

namespace lazyshard {

// The same range of every rank's chunk of one gradient.
struct Piece {
  at::Tensor dense;  // This rank's whole gradient, flat. Undefined counts as zero.
  at::Tensor out;    // This rank's shard of the average.
  ChunkLayout layout;
  int64_t begin;
  int64_t length;
  bool accumulate;

  // The range may pass the end of a short chunk.
  int64_t length_on(int rank) const {
    return std::clamp<int64_t>(layout.length(rank) - begin, 0, length);
  }
  int64_t bytes_on(int rank) const { return length_on(rank) * out.element_size(); }
  Span dense_for(int rank) const {
    return {span_of(dense).data + (layout.begin(rank) + begin) * out.element_size(),
            bytes_on(rank)};
  }
};

// The bulk transfers that all ranks make together, in the same order.
class Collectives {
 public:
  // A rank starts a reduction only when fewer than this many of its own are unfinished.
  static constexpr int kReductionsInFlight = 2;

  virtual ~Collectives() = default;

  // True if a gather has two halves that a rank may start apart: offer(), then gather().
  virtual bool separates_offers() const = 0;
  virtual TransferPtr offer(const Parcel& parcel, int slot) = 0;
  virtual TransferPtr gather(const Parcel& parcel, int slot, const at::Tensor& buffer) = 0;

  // Averages pieces of one dtype over the ranks, into each rank's `out`.
  virtual TransferPtr reduce(std::vector<Piece> pieces) = 0;
  // The most that one reduction may carry, counting every rank's range.
  virtual int64_t max_reduction_bytes() const = 0;
};

}  // namespace lazyshard
