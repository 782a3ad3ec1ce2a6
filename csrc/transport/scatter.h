#pragma once

#include "csrc/control/mesh.h"

// Giving every rank the first rank's values.

namespace lazyshard {

struct Scattered {
  at::Tensor dense;  // Only the first rank's is read. The others give its dtype.
  ChunkLayout layout;
};

// Collective. This rank's part of each of the first rank's tensors, on the host.
std::vector<at::Tensor> scatter_from_first(Mesh& mesh, std::span<const Scattered> tensors);

// Collective. Overwrites a plain tensor with the first rank's.
void copy_from_first(Channel& channel, const at::Tensor& tensor);
void copy_from_first(Mesh& mesh, const at::Tensor& tensor);

}  // namespace lazyshard
