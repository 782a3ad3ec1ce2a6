#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace lazyshard {

// One gradient, in the order of the reductions.
struct BucketItem {
  int64_t length;    // Of a rank's chunk.
  int64_t itemsize;  // As it travels.
  int64_t limit;     // The most bytes that a rank's ranges may take in a bucket of its own.
  bool may_join;     // It may share a bucket with the one before.
};

struct BucketRange {
  size_t item;
  int64_t begin;
  int64_t length;
};

// A large gradient spans several buckets, which bounds the scratch memory.
std::vector<std::vector<BucketRange>> plan_buckets(std::span<const BucketItem> items);

}  // namespace lazyshard
