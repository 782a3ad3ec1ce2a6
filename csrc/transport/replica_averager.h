#pragma once

#include "csrc/control/communicator.h"
#include "csrc/control/transfer.h"
#include "csrc/device/memory.h"

namespace lazyshard {

// Averages shards among the ranks that hold copies of them.
class ReplicaAverager {
 public:
  ReplicaAverager(c10::Device device, CommunicatorPtr communicator)
      : device_(device), communicator_(std::move(communicator)), buffers_(device) {}

  // Collective. Replaces each of the flat `ranges`, which no stream may be using, with its mean.
  TransferPtr average(std::vector<at::Tensor> ranges, c10::ScalarType sent_as);

 private:
  const c10::Device device_;
  const CommunicatorPtr communicator_;
  BufferPool buffers_;
};

}  // namespace lazyshard
