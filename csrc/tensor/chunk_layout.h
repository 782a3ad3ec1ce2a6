#pragma once

#include <algorithm>
#include <cstdint>

namespace lazyshard {

// Splits a tensor's elements, in memory order, into one run per rank as torch.chunk would.
// The last runs may be short or empty.
class ChunkLayout {
 public:
  ChunkLayout(int64_t numel, int ranks)
      : numel_(numel), chunk_((numel + ranks - 1) / ranks), ranks_(ranks) {}

  int64_t numel() const { return numel_; }
  int64_t chunk() const { return chunk_; }
  int ranks() const { return ranks_; }
  int64_t begin(int rank) const { return std::min(numel_, chunk_ * rank); }
  int64_t length(int rank) const { return begin(rank + 1) - begin(rank); }

 private:
  int64_t numel_;
  int64_t chunk_;
  int ranks_;
};

}  // namespace lazyshard
