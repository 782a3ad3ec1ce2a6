#pragma once

#include "csrc/transport/factory.h"

// Giving every rank the first rank's values.

namespace lazyshard {

struct Scattered {
  at::Tensor dense;  // Only the first rank's is read. The others give its dtype.
  ChunkLayout layout;
};

// Collective. This rank's part of each of the first rank's tensors, on the host.
std::vector<at::Tensor> scatter_from_first(Mesh& mesh, std::span<const Scattered> tensors);

// Collective. The same, into this rank's `homes`. If those are on a device, `transport` takes them
// there, and they do not pass through the other ranks' hosts.
void fill_from_first(Mesh& mesh, TransportFactory& transports, Transport& transport,
                     std::span<const Scattered> tensors, const std::vector<at::Tensor>& homes);

// Collective. Overwrites a plain tensor with the first rank's.
void copy_from_first(Channel& channel, const at::Tensor& tensor);
void copy_from_first(Mesh& mesh, const at::Tensor& tensor);

}  // namespace lazyshard
