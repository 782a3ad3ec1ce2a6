#pragma once

#include "csrc/control/offers.h"
#include "csrc/transport/transport.h"

namespace lazyshard {

// For host memory: matched sends and receives over the channel's link, which go straight into
// place. gloo's own all_gather copies twice, and its reduce_scatter is an all-reduce. Users know it
// as "c10d".
class TcpTransport final : public Transport {
 public:
  TcpTransport(Channel& channel, Offers& offers)
      : Transport({"c10d", false}), channel_(channel), offers_(offers) {}

  // A request moves the same bytes in the same way, so nothing else is worth a wait.
  bool takes_offers(Occasion occasion) const override { return occasion == Occasion::kPlanned; }
  TransferPtr offer_gather(Proposal proposal, const std::vector<GatherPart>& parts,
                           const at::Tensor& out) override;
  TransferPtr reduce_scatter(std::vector<GradSlice> slices) override;
  int64_t max_bucket_bytes() const override { return int64_t{16} << 20U; }

 private:
  Channel& channel_;
  Offers& offers_;
};

}  // namespace lazyshard
