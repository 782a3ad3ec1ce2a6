#pragma once

#include "csrc/control/communicator.h"
#include "csrc/transport/transport.h"

namespace lazyshard {

// One all-gather for any number of tensors. This rank's chunks are copied side by side into a slab,
// the slabs are gathered, and one kernel places their contents. A lone tensor needs no slab. One
// whose chunks are not in rank order is broadcast by each owner.
class SlabGather {
 public:
  // Without a `communicator` it only copies.
  SlabGather(const std::vector<GatherPart>& parts, at::Tensor out, CommunicatorPtr communicator,
             Scratch& scratch);

  // Enqueues it on the current stream.
  void run() const;
  bool reads_host_memory() const { return reads_host_memory_; }

 private:
  at::Tensor whole_of(const GatherPart& part) const;
  void all_gather(at::Tensor all, at::Tensor mine) const;
  void run_through_slab() const;
  void run_in_place(const GatherPart& part) const;

  at::Tensor out_;
  CommunicatorPtr communicator_;
  std::vector<GatherPart> in_slab_;
  std::vector<GatherPart> in_place_;
  std::vector<int64_t> sizes_;  // Of each one's chunk in the slab.
  at::Tensor slab_;
  at::Tensor slabs_;
  bool reads_host_memory_ = false;
};

}  // namespace lazyshard
