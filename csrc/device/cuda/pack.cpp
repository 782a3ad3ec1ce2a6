#include <c10/cuda/CUDAGuard.h>

#include "csrc/device/cuda/pack_kernel.h"
#include "csrc/device/fast_paths.h"

namespace lazyshard {
namespace {

std::optional<PackedType> packed_type(const at::Tensor& tensor) {
  switch (tensor.defined() ? tensor.scalar_type() : at::kFloat) {
    case at::kFloat:
      return PackedType::kFloat;
    case at::kHalf:
      return PackedType::kHalf;
    case at::kBFloat16:
      return PackedType::kBFloat16;
    default:
      return std::nullopt;
  }
}

}  // namespace

bool try_fused_pack(std::span<const PackedGradient> gradients, const at::Tensor& bucket,
                    double scale) {
  const auto suits = [](const PackedGradient& gradient) {
    return packed_type(gradient.dense).has_value();
  };
  if (!bucket.is_cuda() || !packed_type(bucket) || !std::ranges::all_of(gradients, suits)) {
    return false;
  }
  const c10::cuda::CUDAGuard on_device(bucket.device());
  PackBatch batch{.bucket = bucket.mutable_data_ptr(),
                  .type = *packed_type(bucket),
                  .rows = bucket.size(0),
                  .row_length = bucket.size(1),
                  .scale = static_cast<float>(scale)};
  for (const PackedGradient& gradient : gradients) {
    const void* data = gradient.dense.defined() ? gradient.dense.const_data_ptr() : nullptr;
    batch.sources[batch.count++] = {data, gradient.range, *packed_type(gradient.dense)};
    if (batch.count == PackBatch::kCapacity || &gradient == &gradients.back()) {
      const cudaError_t status = launch_pack(batch, c10::cuda::getCurrentCUDAStream());
      if (status == cudaErrorNoKernelImageForDevice) {  // Built for other GPUs.
        return false;
      }
      TORCH_CHECK(status == cudaSuccess,
                  "lazyshard: packing gradients failed: ", cudaGetErrorString(status));
      batch.count = 0;
    }
  }
  return true;
}

}  // namespace lazyshard
