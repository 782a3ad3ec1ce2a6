#pragma once

#include "csrc/transport/slot_transport.h"

namespace lazyshard {

// Matched sends and receives over the channel's link, which go straight into place. gloo's own
// all_gather copies twice, and its reduce_scatter is an all-reduce. Users know it as "c10d".
//
// Its collectives are for host memory. Its reads serve any device, and the other transports.
class TcpTransport final : public SlotTransport {
 public:
  TcpTransport(Channel& channel, ShardClient& client, int id);

  TransferPtr read(std::span<const ReadTarget> targets, const at::Tensor& out) override;
  TransferPtr reduce_scatter(std::vector<GradSlice> slices) override;
  void pause(int furthest) override;

 private:
  TransferPtr claim(int slot, const at::Tensor& out) override;
  TransferPtr join(int slot) override;
  TransferPtr discard(int slot) override { return claim(slot, waste_for(*plan_[slot])); }

  ShardClient& client_;
};

}  // namespace lazyshard
