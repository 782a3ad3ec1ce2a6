#pragma once

#include "csrc/transport/paired_collectives.h"
#include "csrc/transport/shared_memory.h"

namespace lazyshard {

// Reductions through shared memory: each rank leaves its peers' ranges in a ring of slots, and each
// owner sums its own in rank order. Parameters in shared memory need no gather.
class SharedCollectives : public PairedCollectives {
 public:
  static int64_t memory_needed(int ranks);
  SharedCollectives(Channel& channel, SharedMemory memory);

  TransferPtr reduce(std::vector<Piece> pieces) override;
  int64_t max_reduction_bytes() const override;

 private:
  class Reduction;

  // How many reductions `rank` has filled its slot for.
  std::atomic<uint32_t>& filled(int rank) const;
  // Where, from the start of the memory, `from` leaves its contribution for `to`.
  int64_t place(uint32_t reduction, int from, int to) const;

  const int rank_;
  const int ranks_;
  SharedMemory memory_;
  uint32_t started_ = 0;
};

}  // namespace lazyshard
