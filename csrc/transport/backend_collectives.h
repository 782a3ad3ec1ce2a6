#pragma once

#include "csrc/transport/collectives.h"
#include "csrc/transport/gloo_backend.h"

namespace lazyshard {

// The collectives of a device's own c10d backend, such as NCCL. Gathers and reductions interleave
// differently on ranks whose graphs differ, so each kind has a communicator to itself.
class BackendCollectives : public Collectives {
 public:
  BackendCollectives(BackendPtr gathers, BackendPtr reductions)
      : gathers_(std::move(gathers)), reductions_(std::move(reductions)) {}

  bool separates_offers() const override { return false; }
  TransferPtr offer(const Parcel& parcel, int slot) override;
  TransferPtr gather(const Parcel& parcel, int slot, const at::Tensor& buffer) override;
  TransferPtr reduce(std::vector<Piece> pieces) override;
  int64_t max_reduction_bytes() const override { return int64_t{256} << 20U; }

 private:
  BackendPtr gathers_;
  BackendPtr reductions_;
};

}  // namespace lazyshard
