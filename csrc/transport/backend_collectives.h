#pragma once

#include "csrc/device/packing.h"
#include "csrc/transport/collectives.h"
#include "csrc/transport/gloo_backend.h"

namespace lazyshard {

// The collectives of a device's own c10d backend, such as NCCL. Gathers and reductions interleave
// differently on ranks whose graphs differ, so each kind has a communicator to itself. A world of
// one has neither, and only copies.
class BackendCollectives : public Collectives {
 public:
  BackendCollectives(c10::Device device, BackendPtr gathers, BackendPtr reductions);

  at::Tensor allocate(int64_t size) override;
  bool separates_offers() const override { return false; }
  TransferPtr offer(const Parcel& parcel, int slot) override;
  TransferPtr gather(const Parcel& parcel, int slot, const at::Tensor& buffer) override;
  TransferPtr reduce(std::vector<Piece> pieces) override;
  int64_t max_reduction_bytes() const override { return int64_t{256} << 20U; }

 private:
  const c10::Device device_;
  const BackendPtr gathers_;
  const BackendPtr reductions_;
  const int rank_;
  const int ranks_;
  BufferPool chunks_;                     // Offloaded shards on their way to a gather.
  BufferPool buckets_;                    // Each holds a bucket's rows, and perhaps then its sums.
  BufferPool landings_{allocate_pinned};  // Sums on their way to be added to offloaded gradients.
};

// A piece's place in a bucket, from `column` on. Its chunks must be in rank order.
PackedRange packed_range(const Piece& piece, int64_t column);

// Scales each rank's range of each piece into that rank's row of `bucket`.
void pack(std::span<const Piece> pieces, const at::Tensor& bucket, double scale);

}  // namespace lazyshard
