#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>

#include "csrc/device/cuda/pack_kernel.h"

namespace lazyshard {
namespace {

constexpr int kThreads = 256;
constexpr int kGroup = 8;  // Elements that a thread moves at once: one or two 16-byte words.
constexpr int64_t kMostBlocks = 2048;

template <typename T>
struct alignas(16) Group {
  T values[kGroup];
};

template <typename From, typename To>
__device__ void pack_row(const From* from, To* to, int64_t count, int64_t length, float scale) {
  const int64_t first = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t step = int64_t{gridDim.x} * kThreads;
  const bool aligned =
      (reinterpret_cast<uintptr_t>(from) | reinterpret_cast<uintptr_t>(to)) % 16 == 0;
  const int64_t groups = aligned ? count / kGroup : 0;
  for (int64_t index = first; index < groups; index += step) {
    const Group<From> loaded = reinterpret_cast<const Group<From>*>(from)[index];
    Group<To> scaled;
#pragma unroll
    for (int lane = 0; lane < kGroup; ++lane) {
      scaled.values[lane] = To(static_cast<float>(loaded.values[lane]) * scale);
    }
    reinterpret_cast<Group<To>*>(to)[index] = scaled;
  }
  for (int64_t index = groups * kGroup + first; index < length; index += step) {
    to[index] = To(index < count ? static_cast<float>(from[index]) * scale : 0.0F);
  }
}

// The grid says which gradient and which row, so a thread neither divides nor branches on a type.
template <typename To>
__global__ void pack(const __grid_constant__ PackBatch batch) {
  const PackBatch::Source& source = batch.sources[blockIdx.z];
  const PackedRow row = locate(source.range, batch.row_length, blockIdx.y);
  const auto pack_from = [&](const auto* data) {
    pack_row(data + row.from, static_cast<To*>(batch.bucket) + row.to, row.count,
             source.range.length, batch.scale);
  };
  switch (source.type) {
    case PackedType::kHalf:
      return pack_from(static_cast<const __half*>(source.data));
    case PackedType::kBFloat16:
      return pack_from(static_cast<const __nv_bfloat16*>(source.data));
    default:
      return pack_from(static_cast<const float*>(source.data));
  }
}

}  // namespace

cudaError_t launch_pack(const PackBatch& batch, cudaStream_t stream) {
  int64_t longest = 1;
  for (int index = 0; index < batch.count; ++index) {
    longest = std::max(longest, batch.sources[index].range.length);
  }
  const int64_t wanted = (longest - 1) / (kThreads * kGroup) + 1;
  const dim3 blocks(std::min(wanted, (kMostBlocks - 1) / batch.rows + 1), batch.rows, batch.count);
  const auto kernel = batch.type == PackedType::kHalf       ? pack<__half>
                      : batch.type == PackedType::kBFloat16 ? pack<__nv_bfloat16>
                                                            : pack<float>;
  kernel<<<blocks, kThreads, 0, stream>>>(batch);
  return cudaGetLastError();
}

}  // namespace lazyshard
