#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "csrc/device/packing.h"

// What a device may do better than generic code. cuda/ has them for CUDA.

namespace lazyshard {

class PeerDriver;

struct PackedGradient {
  at::Tensor dense;  // Flat. Undefined counts as zero.
  PackedRange range;
};

// Casts, scales and packs `gradients` into the 2-D `bucket` with one kernel, on the current stream.
// False, with nothing done, if there is no such kernel for these tensors.
bool try_fused_pack(std::span<const PackedGradient> gradients, const at::Tensor& bucket,
                    double scale);

// A stream of high priority that nobody else has. torch's CUDA streams all come from a pool that
// hands its 32 out in turn, so one of those could also be a communicator's.
std::optional<c10::Stream> try_create_stream(c10::Device device);

// Null if this build has none for `device`.
PeerDriver* built_in_peer_driver(c10::Device device);

// Asks CUDA's driver whether a graph is being captured on `stream`, for a torch that cannot say.
bool driver_is_capturing(const c10::Stream& stream);

}  // namespace lazyshard
