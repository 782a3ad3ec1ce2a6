// Stands in for this folder where there is no CUDA toolkit, or torch has no CUDA.

#include "csrc/device/fast_paths.h"

namespace lazyshard {

bool try_fused_pack(std::span<const PackedGradient> /*gradients*/, const at::Tensor& /*bucket*/,
                    double /*scale*/) {
  return false;
}

bool can_average(c10d::Backend& /*backend*/) { return false; }

void prefer_high_priority(c10d::Backend::Options& /*options*/) {}

}  // namespace lazyshard
