#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>

#include "csrc/device/cuda/pack_kernel.h"

namespace lazyshard {
namespace {

constexpr int kThreads = 256;
constexpr int64_t kMostBlocks = 2048;

__device__ float load(const void* data, PackedType type, int64_t index) {
  switch (type) {
    case PackedType::kHalf:
      return __half2float(static_cast<const __half*>(data)[index]);
    case PackedType::kBFloat16:
      return __bfloat162float(static_cast<const __nv_bfloat16*>(data)[index]);
    default:
      return static_cast<const float*>(data)[index];
  }
}

__device__ void store(void* data, PackedType type, int64_t index, float value) {
  switch (type) {
    case PackedType::kHalf:
      static_cast<__half*>(data)[index] = __float2half(value);
      break;
    case PackedType::kBFloat16:
      static_cast<__nv_bfloat16*>(data)[index] = __float2bfloat16(value);
      break;
    default:
      static_cast<float*>(data)[index] = value;
  }
}

// A row of blocks for each gradient, so a block never branches on the types.
__global__ void pack(const __grid_constant__ PackBatch batch) {
  const PackBatch::Source& source = batch.sources[blockIdx.y];
  const int64_t count = source.range.length * batch.rows;
  const int64_t step = int64_t{gridDim.x} * kThreads;
  for (int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x; index < count; index += step) {
    const PackedElement element = locate(source.range, batch.row_length, index);
    const float value = element.from < 0 ? 0.0F : load(source.data, source.type, element.from);
    store(batch.bucket, batch.type, element.to, value * batch.scale);
  }
}

}  // namespace

cudaError_t launch_pack(const PackBatch& batch, cudaStream_t stream) {
  int64_t longest = 1;
  for (int index = 0; index < batch.count; ++index) {
    longest = std::max(longest, batch.sources[index].range.length * batch.rows);
  }
  const dim3 blocks(std::min(kMostBlocks, (longest + kThreads - 1) / kThreads), batch.count);
  pack<<<blocks, kThreads, 0, stream>>>(batch);
  return cudaGetLastError();
}

}  // namespace lazyshard
