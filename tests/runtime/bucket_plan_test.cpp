#include "csrc/runtime/reduce/bucket_plan.h"

#include <gtest/gtest.h>

#include <numeric>
#include <random>

#include "csrc/transport/bucket_sizes.h"

namespace lazyshard {

TEST(BucketPlan, CoversEachElementOnceWithinTheLimit) {
  std::mt19937 random(0);
  for (int trial = 0; trial < 300; ++trial) {
    const auto limit = static_cast<int64_t>(16 + random() % 500);
    std::vector<BucketItem> items(1 + random() % 8);
    for (BucketItem& item : items) {
      item = {static_cast<int64_t>(random() % 300), 4, limit, random() % 4 > 0};
    }
    std::vector<int64_t> covered(items.size());
    for (const std::vector<BucketRange>& bucket : plan_buckets(items)) {
      int64_t bytes = 0;
      for (const auto& [item, begin, length] : bucket) {
        ASSERT_EQ(std::exchange(covered[item], begin + length), begin);
        ASSERT_TRUE(bytes == 0 || items[item].may_join);
        bytes += 4 * length;
      }
      ASSERT_TRUE(0 < bytes && bytes <= limit);
    }
    ASSERT_TRUE(std::ranges::equal(covered, items, {}, {}, &BucketItem::length));
  }
}

// The figures of docs/performance.md: Llama 3's 70B shapes, in the order of a backward.
TEST(BucketPlan, TakesAboutOneCollectiveForEachBlockOfALargeModel) {
  constexpr int64_t kWidth = 8192;
  const std::vector<int64_t> block{28672, 28672, 28672, 1, 8192, 1024, 1024, 8192, 1};
  std::vector<int64_t> rows{128256, 1};
  for (int layer = 0; layer < 80; ++layer) {
    rows.insert(rows.end(), block.begin(), block.end());
  }
  rows.push_back(128256);
  const int64_t block_bytes = std::reduce(block.begin(), block.end()) * kWidth * 4;
  const int64_t total_bytes = std::reduce(rows.begin(), rows.end()) * kWidth * 4;
  const auto count = [&](int ranks, int64_t most) {
    std::vector<BucketItem> items;
    items.reserve(rows.size());
    for (const int64_t count : rows) {
      items.push_back({count * kWidth / ranks, 4,
                       std::min(range_bytes(total_bytes / ranks), most / ranks), true});
    }
    return plan_buckets(items).size();
  };
  for (const int ranks : {8, 64, 1024}) {
    EXPECT_EQ(count(ranks, collective_bucket_bytes(block_bytes, ranks)), 84);
  }
  EXPECT_EQ(count(8, ring_bucket_bytes(block_bytes, 8)), 328);
}

}  // namespace lazyshard
