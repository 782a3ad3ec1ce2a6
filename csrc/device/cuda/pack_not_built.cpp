// Stands in for pack.cpp where there is no nvcc, or torch has no CUDA.

#include "csrc/device/fast_paths.h"

namespace lazyshard {

bool try_fused_pack(std::span<const PackedGradient> /*gradients*/, const at::Tensor& /*bucket*/,
                    double /*scale*/) {
  return false;
}

}  // namespace lazyshard
