#pragma once

#include "csrc/transport/channel.h"
#include "csrc/transport/collectives.h"

namespace lazyshard {

// Collectives for host memory, made of matched sends and receives that go straight into place.
// gloo's own all_gather copies twice and its reduce_scatter is an all-reduce.
class PairedCollectives : public Collectives {
 public:
  explicit PairedCollectives(Channel& channel) : channel_(channel) {}

  bool separates_offers() const override { return true; }
  TransferPtr offer(const Parcel& parcel, int slot) override;
  TransferPtr gather(const Parcel& parcel, int slot, const at::Tensor& buffer) override;
  TransferPtr reduce(std::vector<Piece> pieces) override;
  int64_t max_reduction_bytes() const override { return int64_t{16} << 20U; }

 private:
  Channel& channel_;
};

}  // namespace lazyshard
