#include <ATen/ops/arange.h>
#include <ATen/ops/empty_strided.h>
#include <gtest/gtest.h>

#include "csrc/tensor/geometry.h"

namespace lazyshard {

TEST(ChunkLayout, SplitsAsTorchChunkDoes) {
  for (int64_t numel = 1; numel < 40; ++numel) {
    for (int ranks = 1; ranks < 10; ++ranks) {
      const at::Tensor flat = at::arange(numel);
      const std::vector<at::Tensor> chunks = flat.chunk(ranks);
      for (int rank = 0; rank < ranks; ++rank) {
        const at::Tensor part = part_of(flat, ChunkLayout(numel, ranks), rank);
        EXPECT_TRUE(rank < std::ssize(chunks) ? part.equal(chunks[rank]) : part.numel() == 0);
      }
    }
  }
}

TEST(Geometry, FlattensInTheMemoryOrderOfAnotherTensor) {
  const at::Tensor transposed = at::empty_strided({2, 3}, {1, 2});
  const at::Tensor flat = flatten_like(at::arange(3), transposed);
  EXPECT_TRUE(flat.equal(at::arange(3).repeat_interleave(2)));
}

}  // namespace lazyshard
