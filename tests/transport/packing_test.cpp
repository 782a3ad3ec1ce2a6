#include "csrc/device/packing.h"

#include <ATen/ops/full.h>
#include <ATen/ops/rand.h>
#include <gtest/gtest.h>

#include <random>

#include "csrc/transport/bucket_packing.h"

namespace lazyshard {

// The CUDA kernel is this loop, with a part of the grid for each row.
TEST(Packing, TheKernelsArithmeticFillsABucketAsTheGenericCodeDoes) {
  std::mt19937 random(0);
  const auto below = [&](int64_t end) { return static_cast<int64_t>(random() % end); };
  for (int trial = 0; trial < 300; ++trial) {
    const auto ranks = static_cast<int>(1 + below(5));
    std::vector<GradSlice> slices;
    int64_t width = 0;
    for (int64_t count = 1 + below(3); count > 0; --count) {
      const ChunkLayout layout(1 + below(30), ranks);
      const int64_t begin = below(layout.chunk());
      slices.push_back({below(4) > 0 ? at::rand({layout.numel()}) : at::Tensor(),
                        {},
                        at::kFloat,
                        layout,
                        begin,
                        1 + below(layout.chunk() - begin),
                        false});
      width += slices.back().length;
    }
    const at::Tensor generic = at::full({ranks, width}, NAN);
    std::vector<GradSlice> packed = slices;
    pack(packed, generic, 0.5);

    const at::Tensor fused = at::full({ranks, width}, NAN);
    int64_t column = 0;
    for (const GradSlice& slice : slices) {
      const PackedRange range = packed_range(slice, column);
      for (int row = 0; row < ranks; ++row) {
        const auto [from, to, count] = locate(range, width, row);
        for (int64_t index = 0; index < range.length; ++index) {
          fused.data_ptr<float>()[to + index] =
              index < count ? 0.5F * slice.dense.data_ptr<float>()[from + index] : 0;
        }
      }
      column += slice.length;
    }
    ASSERT_TRUE(fused.equal(generic)) << "trial " << trial;
  }
}

}  // namespace lazyshard
