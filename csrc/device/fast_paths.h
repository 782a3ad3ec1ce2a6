#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <span>

#include "csrc/device/packing.h"

// What a device may do better than generic code. cuda/ has them for CUDA and NCCL.

namespace lazyshard {

struct PackedGradient {
  at::Tensor dense;  // Flat. Undefined counts as zero.
  PackedRange range;
};

// Casts, scales and packs `gradients` into the 2-D `bucket` with one kernel, on the current stream.
// False, with nothing done, if there is no such kernel for these tensors.
bool try_fused_pack(std::span<const PackedGradient> gradients, const at::Tensor& bucket,
                    double scale);

// Whether the backend's reductions can divide as they add.
bool can_average(c10d::Backend& backend);

// Asks that a communicator's kernels run ahead of the training's.
void prefer_high_priority(c10d::Backend::Options& options);

}  // namespace lazyshard
