#pragma once

#include "csrc/transport/shm/shared_memory.h"
#include "csrc/transport/transport.h"

namespace lazyshard {

// For CPU ranks on one host. The homes are in shared memory, so parameters need no gather. For a
// reduction each rank leaves its peers' ranges in a ring of slots, and each owner sums its own in
// rank order.
class ShmTransport final : public Transport {
 public:
  // Collective. Null if the ranks cannot share memory, with the reason in `error`. `reads` serves
  // the shards that are away from their homes.
  static std::unique_ptr<Transport> open(Channel& channel, Transport& reads, std::string& error);
  ShmTransport(Channel& channel, Transport& reads, SharedMemory ring);

  Homes reserve(const Homes::Request& request) override;
  TransferPtr read(std::span<const ReadTarget> targets, const at::Tensor& out) override {
    return reads_.read(targets, out);
  }
  TransferPtr reduce_scatter(std::vector<GradSlice> slices) override;

 private:
  class Reduction;

  // How many reductions `rank` has filled its slot for.
  std::atomic<uint32_t>& filled(int rank) const;
  // Where, from the start of the memory, `from` leaves its contribution for `to`.
  int64_t place(uint32_t reduction, int from, int to) const;

  Channel& channel_;
  Transport& reads_;
  const int rank_;
  const int ranks_;
  SharedMemory memory_;
  uint32_t started_ = 0;
};

}  // namespace lazyshard
