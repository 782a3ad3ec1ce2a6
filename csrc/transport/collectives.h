#pragma once

#include <span>

#include "csrc/transport/parcel.h"
#include "csrc/transport/transfer.h"

namespace lazyshard {

// The same range of every rank's chunk of one gradient.
struct Piece {
  // This rank's whole gradient, flat and in shard order. Undefined counts as zero. On the CPU it is
  // in the dtype in which it travels.
  at::Tensor dense;
  at::Tensor out;  // This rank's shard of the average. Undefined if it is not wanted.
  c10::ScalarType sent_as;
  ChunkLayout layout;
  int64_t begin;
  int64_t length;
  bool accumulate;

  // The range may pass the end of a short chunk.
  int64_t length_on(int rank) const {
    return std::clamp<int64_t>(layout.length(rank) - begin, 0, length);
  }
  int64_t bytes_on(int rank) const { return length_on(rank) * size_of(sent_as); }
  Span dense_for(int rank) const {
    return {span_of(dense).data + (layout.begin(rank) + begin) * size_of(sent_as), bytes_on(rank)};
  }
  at::Tensor out_on(int rank) const {
    return out.narrow(0, std::min(begin, out.numel()), length_on(rank));
  }
};

// The bulk transfers that all ranks make together, in the same order.
class Collectives {
 public:
  // A rank starts a reduction only when fewer than this many of its own are unfinished.
  static constexpr int kReductionsInFlight = 2;

  virtual ~Collectives() = default;

  // Memory to gather into.
  virtual at::Tensor allocate(int64_t size) { return allocate_bytes(size, at::kCPU); }

  // True if a gather has two halves that a rank may start apart: offer(), then gather().
  virtual bool separates_offers() const = 0;
  virtual TransferPtr offer(const Parcel& parcel, int slot) = 0;
  virtual TransferPtr gather(const Parcel& parcel, int slot, const at::Tensor& buffer) = 0;

  // Averages pieces that are sent as one dtype over the ranks, into each rank's `out`.
  virtual TransferPtr reduce(std::vector<Piece> pieces) = 0;
  // The most that one reduction may carry, counting every rank's range.
  virtual int64_t max_reduction_bytes() const = 0;
};

}  // namespace lazyshard
