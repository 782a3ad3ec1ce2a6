#pragma once

#include "csrc/control/communicator.h"
#include "csrc/control/offers.h"
#include "csrc/transport/transport.h"

namespace lazyshard {

// The collectives of a device's own c10d backend, such as NCCL, on one communicator and one side
// stream. See Note [Offers]. A row of one has no communicator, and only copies.
//
// Every operand is in ordinary memory, and none comes from Backend::allocateTensor or a MemPool.
// NCCL requires that all ranks or none pass registered memory.
class C10dTransport final : public Transport {
 public:
  C10dTransport(Offers& offers, c10::Device device, CommunicatorPtr communicator);

  void prepare(const Demand& demand) override;
  void trim() override;
  bool takes_offers(Occasion /*occasion*/) const override { return true; }
  TransferPtr offer_gather(Proposal proposal, const std::vector<GatherPart>& parts,
                           const at::Tensor& out) override;
  TransferPtr all_gather(const std::vector<GatherPart>& parts, const at::Tensor& out) override;
  TransferPtr reduce_scatter(std::vector<GradSlice> slices) override;
  int64_t max_bucket_bytes() const override { return max_bucket_bytes_; }

 private:
  // What a launch shares with this.
  struct Buffers {
    Scratch slab;
    std::array<Scratch, kReductionsInFlight> buckets;
    BufferPool landings{allocate_pinned};
  };

  Offers::Launch prepare_gather(const std::vector<GatherPart>& parts, const at::Tensor& out);
  TransferPtr require(Offers::Launch launch);

  Offers& offers_;
  const c10::Device device_;
  const CommunicatorPtr communicator_;
  const int rank_;
  const int ranks_;
  const std::shared_ptr<Buffers> buffers_;
  int64_t max_bucket_bytes_;
  size_t reductions_ = 0;
};

}  // namespace lazyshard
