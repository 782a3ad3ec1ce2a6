#pragma once

#include "csrc/control/communicator.h"
#include "csrc/transport/slot_transport.h"

namespace lazyshard {

// The collectives of a device's own c10d backend, such as NCCL. Gathers and reductions interleave
// differently on ranks whose graphs differ, so each kind has a communicator to itself. A world of
// one has neither, and only copies.
//
// No buffer comes from Backend::allocateTensor. NCCL requires that all ranks or none pass
// registered memory, and a rank that has left the plan gathers into another buffer than its peers
// do.
class C10dTransport final : public SlotTransport {
 public:
  // `reads` serves what one rank reads alone.
  C10dTransport(Channel& channel, Transport& reads, int id, c10::Device device,
                CommunicatorPtr gathers, CommunicatorPtr reductions);

  TransferPtr read(std::span<const ReadTarget> targets, const at::Tensor& out) override {
    return reads_.read(targets, out);
  }
  TransferPtr reduce_scatter(std::vector<GradSlice> slices) override;
  void pause(int furthest) override;
  void resume() override;

 private:
  TransferPtr claim(int slot, const at::Tensor& out) override;
  TransferPtr join(int slot) override { return discard(slot); }
  TransferPtr discard(int slot) override;
  void on_new_plan() override { ready_ = plan_.empty() ? nullptr : mark_stream(device_); }
  TransferPtr all_gather(const GatherLayout& unit, const at::Tensor& buffer);

  Transport& reads_;
  const c10::Device device_;
  const CommunicatorPtr gathers_;
  const CommunicatorPtr reductions_;
  const int rank_;
  const int ranks_;
  StreamPoint ready_;                     // When the homes hold what the plan sends.
  BufferPool chunks_;                     // Offloaded shards on their way to a gather.
  BufferPool buckets_;                    // Each holds a bucket's rows, and perhaps then its sums.
  BufferPool landings_{allocate_pinned};  // Sums on their way to be added to offloaded gradients.
};

}  // namespace lazyshard
