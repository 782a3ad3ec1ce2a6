#pragma once

#include "csrc/transport/one_host_transport.h"
#include "csrc/transport/peer/arena.h"

namespace lazyshard {

// For devices on one host. The homes are in an Arena, so a gather is a batch of copies that the
// reader makes alone: no collective and no kernel. Buckets go through each rank's ring, and so does
// what has no home. See Note [Reading in place].
class PeerTransport final : public OneHostTransport {
 public:
  // Collective. Null if the probe fails on any rank, with the reason in `error`.
  static std::unique_ptr<Transport> open(Channel& channel, Offers& offers, c10::Device device,
                                         const Arena::ByteCount& arena_bytes, std::string& error);
  PeerTransport(Channel& channel, Offers& offers, c10::Device device, PeerDriver& driver,
                std::shared_ptr<Signals> signals, Arena::ByteCount arena_bytes);

  Homes reserve(const Homes::Request& request) override;
  void prepare(const Demand& demand) override;
  void trim() override;

  TransferPtr pull(const GatherLayout& unit, std::span<ReadTarget> targets,
                   const at::Tensor& out) override;
  TransferPtr pull_ranges(const GatherLayout::Member& member, c10::ArrayRef<ElementRange> ranges,
                          const at::Tensor& out) override;
  // A round of the ring needs its place among the others, which a prefetch does not have.
  bool takes_offers(Occasion occasion) const override { return occasion == Occasion::kInStep; }
  TransferPtr offer_gather(Proposal proposal, const std::vector<GatherPart>& parts,
                           const at::Tensor& out) override;
  TransferPtr all_gather(const std::vector<GatherPart>& parts, const at::Tensor& out) override;
  TransferPtr reduce_scatter(std::vector<GradSlice> slices) override;
  int64_t max_bucket_bytes() const override { return bucket_bytes_; }

 private:
  class RingGather;

  Homes::OfUnit place(std::span<const Homes::Member> members, Arena& arena,
                      std::vector<int64_t>& ends);
  TransferPtr copy_from_homes(const std::vector<PeerDriver::Copy>& copies);
  std::string make_rings(int64_t bucket_bytes);
  void check_growth(const std::string& error) const;
  at::Tensor own_slot(uint32_t slot) const;
  std::byte* slot_of(int rank, uint32_t slot) const;
  // This rank last, after the others from the next on, so that no owner serves all at once.
  std::vector<int> reading_order() const;

  PeerDriver& driver_;
  const Arena::ByteCount arena_bytes_;
  std::shared_ptr<Arena> rings_;
  int64_t bucket_bytes_ = 0;
  int64_t slot_bytes_ = 0;
  Scratch rows_;  // This rank's row of each rank's bucket,
  Scratch sums_;  // and their sum.
  BufferPool landings_{allocate_pinned};
};

}  // namespace lazyshard
