#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "csrc/device/packing.h"

// What a device may do better than generic code. cuda/ has them for CUDA.

namespace lazyshard {

struct PackedGradient {
  at::Tensor dense;  // Flat. Undefined counts as zero.
  PackedRange range;
};

// Casts, scales and packs `gradients` into the 2-D `bucket` with one kernel, on the current stream.
// False, with nothing done, if there is no such kernel for these tensors.
bool try_fused_pack(std::span<const PackedGradient> gradients, const at::Tensor& bucket,
                    double scale);

// Asks CUDA's driver whether a graph is being captured on `stream`, for a torch that cannot say.
bool driver_is_capturing(const c10::Stream& stream);

}  // namespace lazyshard
