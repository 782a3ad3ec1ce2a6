#include "csrc/runtime/setup/partition.h"

#include <gtest/gtest.h>

#include <random>

namespace lazyshard {

using Ends = std::vector<size_t>;
constexpr int64_t kMB = 1 << 20;

TEST(Partition, MakesAUnitOfEachBlockAndMergesSmallOnes) {
  const std::vector<Weight> weights{{"embed.weight", 4 * kMB},  {"layers.0.a.weight", kMB},
                                    {"layers.0.b.weight", kMB}, {"layers.1.a.weight", kMB},
                                    {"layers.1.b.weight", kMB}, {"norm.weight", 64},
                                    {"head.weight", 4 * kMB}};
  EXPECT_EQ(partition(weights, std::nullopt), (Ends{1, 3, 5, 7}));
}

TEST(Partition, LooksInsideABlockThatIsMostOfTheModel) {
  const std::vector<Weight> weights{{"0.layers.0.w", kMB},
                                    {"0.layers.0.b", kMB},
                                    {"0.layers.1.w", kMB},
                                    {"0.layers.1.b", kMB},
                                    {"1.w", kMB}};
  EXPECT_EQ(partition(weights, std::nullopt), (Ends{2, 4, 5}));
}

TEST(Partition, CoversEverythingAndLeavesRoomToPrefetch) {
  std::mt19937 random(0);
  for (int trial = 0; trial < 500; ++trial) {
    std::vector<Weight> weights(1 + random() % 40);
    for (size_t index = 0; index < weights.size(); ++index) {
      weights[index] = {"a." + std::to_string(index / 6) + ".m" + std::to_string(index / 2) + ".w",
                        static_cast<int64_t>(random() % 1000)};
    }
    const auto window = static_cast<int64_t>(1000 + random() % 5000);
    size_t begin = 0;
    for (const size_t end : partition(weights, window)) {
      ASSERT_GT(end, begin);
      int64_t bytes = 0;
      for (size_t index = begin; index < end; ++index) {
        bytes += weights[index].bytes;
      }
      EXPECT_TRUE(end == begin + 1 || bytes <= window / 2);
      begin = end;
    }
    EXPECT_EQ(begin, weights.size());
  }
}

}  // namespace lazyshard
