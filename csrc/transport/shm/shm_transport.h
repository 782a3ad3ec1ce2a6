#pragma once

#include "csrc/transport/one_host_transport.h"

namespace lazyshard {

// For CPU ranks on one host. The homes lie side by side in shared memory, so parameters need no
// gather. For a reduction each rank leaves its peers' ranges in its ring, and each owner sums its
// own in rank order.
class ShmTransport final : public OneHostTransport {
 public:
  // Collective. Null if the ranks cannot share memory, with the reason in `error`.
  static std::unique_ptr<Transport> open(Channel& channel, Offers& offers, std::string& error);
  ShmTransport(Channel& channel, Offers& offers, std::shared_ptr<Signals> signals,
               SharedMemory rings);

  Homes reserve(const Homes::Request& request) override;
  TransferPtr reduce_scatter(std::vector<GradSlice> slices) override;
  int64_t max_bucket_bytes() const override { return range_of(ranks_) * ranks_; }

 private:
  // What one rank sends one peer at most. A slot's size is fixed, so the host's total is linear.
  static int64_t range_of(int64_t ranks) { return round_up((int64_t{4} << 20U) / ranks, 4096); }

  // Where, from the start of the memory, `from` leaves its contribution for `to`.
  int64_t place(uint32_t slot, int from, int to) const {
    return ((int64_t{from} * kSlots + slot) * ranks_ + to) * range_of(ranks_);
  }
  void fill(uint32_t slot, const std::vector<GradSlice>& slices) const;
  void sum(uint32_t slot, const std::vector<GradSlice>& slices) const;

  const SharedMemory rings_;
};

}  // namespace lazyshard
