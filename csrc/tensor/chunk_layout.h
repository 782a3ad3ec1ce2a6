#pragma once

#include <c10/util/ArrayRef.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

// Note [Shard order]
// Every shard is one run of its tensor's elements in shard order, so the transports know nothing
// of shapes. By default that is memory order. A tensor that is split along a dimension has that
// dimension moved to the front. Where that changes the order, elements are rearranged on their way
// between a whole tensor and the transports, and the tensor's own strides stay as they were.

namespace lazyshard {

// torch.chunk along `dim`, with chunk i on rank `owners[i]`.
struct ChunkSpec {
  int64_t dim = 0;
  std::vector<int64_t> owners;
};

// Consecutive elements, in shard order.
struct ElementRange {
  int64_t begin;
  int64_t length;
  bool operator==(const ElementRange&) const = default;
};

// What one rank has of such a range, and where that goes if the ranges are laid end to end.
struct RangePart {
  ElementRange in_shard;
  int64_t place;
};

// Splits a tensor's elements into runs as torch.chunk would, at most one for each rank. The last
// runs may be short or empty.
class ChunkLayout {
 public:
  // How a tensor with a spec is cut: in memory it is [outer, sizes[spec.dim], inner].
  struct Split {
    ChunkSpec spec;
    std::vector<int64_t> sizes;
    std::vector<int64_t> strides;
    int64_t outer = 1;
    int64_t inner = 1;
    std::vector<int> places;  // Which chunk each rank has; -1 for none.
  };

  // Equal runs in memory order, in rank order.
  ChunkLayout(int64_t numel, int ranks)
      : numel_(numel), chunk_((numel + ranks - 1) / ranks), ranks_(ranks) {}
  // The tensor must be dense, and the spec valid for it and for that many ranks.
  ChunkLayout(c10::IntArrayRef sizes, c10::IntArrayRef strides, const ChunkSpec& spec, int ranks);

  int64_t numel() const { return numel_; }
  int64_t chunk() const { return chunk_; }
  int ranks() const { return ranks_; }
  // Null without a spec.
  const Split* split() const { return split_.get(); }

  // Which chunk `rank` has; -1 for none.
  int place(int rank) const { return split_ ? split_->places[rank] : rank; }
  int64_t begin(int rank) const {
    return place(rank) < 0 ? numel_ : std::min(numel_, chunk_ * place(rank));
  }
  int64_t length(int rank) const { return std::min(chunk_, numel_ - begin(rank)); }
  // What `rank` sends, and what all do together, when short chunks are padded.
  int64_t padded_length(int rank) const { return place(rank) < 0 ? 0 : chunk_; }
  int64_t padded_numel() const {
    return chunk_ * (split_ ? std::ssize(split_->spec.owners) : ranks_);
  }

  std::vector<RangePart> parts_of(c10::ArrayRef<ElementRange> ranges, int rank) const;

  // True if rank r has chunk r, as an all-gather assumes.
  bool is_in_rank_order() const;
  // True if shard order is not memory order.
  bool reorders() const { return split_ && split_->outer > 1; }
  // True if every rank has the same elements of both, in the same order.
  bool matches(const ChunkLayout& other) const;

 private:
  int64_t numel_;
  int64_t chunk_;
  int ranks_;
  std::shared_ptr<const Split> split_;
};

}  // namespace lazyshard
