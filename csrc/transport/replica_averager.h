#pragma once

#include "csrc/control/c10d_fwd.h"
#include "csrc/control/transfer.h"
#include "csrc/device/memory.h"

namespace lazyshard {

// Averages shards among the ranks that hold copies of them.
class ReplicaAverager {
 public:
  ReplicaAverager(c10::Device device, BackendPtr backend);
  ~ReplicaAverager();

  // Collective. Replaces each of the flat `ranges`, which no stream may be using, with its mean.
  TransferPtr average(std::vector<at::Tensor> ranges, c10::ScalarType sent_as);

 private:
  const c10::Device device_;
  const BackendPtr backend_;
  BufferPool buffers_;
};

}  // namespace lazyshard
