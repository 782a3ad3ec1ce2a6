#pragma once

#include <cuda_runtime_api.h>

#include "csrc/device/packing.h"

namespace lazyshard {

enum class PackedType : int32_t { kFloat, kHalf, kBFloat16 };

// It travels as the kernel's argument, which may take 4 KB.
struct PackBatch {
  static constexpr int kCapacity = 64;

  struct Source {
    const void* data;
    PackedRange range;
    PackedType type;
  };

  Source sources[kCapacity];
  int count;
  void* bucket;
  PackedType type;
  int64_t rows;
  int64_t row_length;
  float scale;
};

cudaError_t launch_pack(const PackBatch& batch, cudaStream_t stream);

}  // namespace lazyshard
