#pragma once

#include "csrc/control/communicator.h"
#include "csrc/control/offers.h"

namespace lazyshard {

// Keeps shards alike among the ranks that hold copies of them. Its calls are collective over the
// whole mesh, which gives a device's columns one order with its rows.
class ReplicaAverager {
 public:
  ReplicaAverager(Offers& offers, c10::Device device, CommunicatorPtr communicator)
      : offers_(offers),
        device_(device),
        communicator_(std::move(communicator)),
        on_device_(Side::kColumn, device) {}

  // Replaces each of the flat `ranges` with its mean, or with the first row's.
  TransferPtr average(const std::vector<at::Tensor>& ranges, c10::ScalarType sent_as);
  TransferPtr copy_from_first(const std::vector<at::Tensor>& ranges);

  // Frees the buffers that it can make again.
  void trim() { on_device_.release(); }

 private:
  TransferPtr exchange(const std::vector<at::Tensor>& ranges, c10::ScalarType sent_as,
                       bool averages);

  Offers& offers_;
  const c10::Device device_;
  const CommunicatorPtr communicator_;
  Scratch on_device_;
  BufferPool on_host_;
};

}  // namespace lazyshard
