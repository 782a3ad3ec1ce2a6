#pragma once

#include <algorithm>
#include <cstdint>

// How large a bucket is. The model says what is worth its memory, and the link sets a limit.

namespace lazyshard {

// Below this for each rank, a reduction is mostly latency.
constexpr int64_t kWorthwhileRange = int64_t{512} << 10U;
constexpr int64_t kSmallestRange = int64_t{64} << 10U;

// One rank's range of a bucket, if its shards of the gradients take `total` bytes. Buckets in
// flight hold their dense gradients, so a bucket is a small share of the model, unless that is
// small too.
constexpr int64_t range_bytes(int64_t total) {
  return std::max(total / 48, std::clamp(total / 16, kSmallestRange, kWorthwhileRange));
}

// A collective's latency grows with the ranks, so it takes a whole block's gradients.
constexpr int64_t collective_bucket_bytes(int64_t block_bytes, int ranks) {
  return std::max({block_bytes, ranks * kWorthwhileRange, int64_t{32} << 20U});
}

// A bucket in a ring costs a few stream operations, and the ring holds four for good.
constexpr int64_t ring_bucket_bytes(int64_t block_bytes, int ranks) {
  return std::max(block_bytes / 3, ranks * kWorthwhileRange);
}

}  // namespace lazyshard
