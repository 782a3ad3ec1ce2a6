#include "csrc/tensor/chunk_layout.h"

#include <c10/util/accumulate.h>

namespace lazyshard {

ChunkLayout::ChunkLayout(c10::IntArrayRef sizes, c10::IntArrayRef strides, const ChunkSpec& spec,
                         int ranks)
    : numel_(c10::multiply_integers(sizes)), chunk_(0), ranks_(ranks) {
  Split split{spec, sizes.vec(), strides.vec(), 1, 1, std::vector<int>(ranks, -1)};
  split.spec.dim += spec.dim < 0 ? std::ssize(sizes) : 0;
  const auto chunks = std::ssize(spec.owners);
  for (int place = 0; place < chunks; ++place) {
    split.places[spec.owners[place]] = place;
  }
  if (const int64_t extent = sizes[split.spec.dim]; numel_ > 0) {
    split.inner = extent > 1 ? strides[split.spec.dim] : numel_;
    split.outer = numel_ / (extent * split.inner);
    chunk_ = (extent + chunks - 1) / chunks * (numel_ / extent);
  }
  split_ = std::make_shared<const Split>(std::move(split));
}

std::vector<RangePart> ChunkLayout::parts_of(c10::ArrayRef<ElementRange> ranges, int rank) const {
  std::vector<RangePart> parts;
  int64_t place = 0;
  for (const ElementRange& range : ranges) {
    const int64_t first = std::max(range.begin, begin(rank));
    const int64_t end = std::min(range.begin + range.length, begin(rank) + length(rank));
    if (first < end) {
      parts.push_back({{first - begin(rank), end - first}, place + first - range.begin});
    }
    place += range.length;
  }
  return parts;
}

bool ChunkLayout::is_in_rank_order() const {
  return !split_ ||
         (std::ssize(split_->spec.owners) == ranks_ && std::ranges::is_sorted(split_->places));
}

bool ChunkLayout::matches(const ChunkLayout& other) const {
  if (numel_ != other.numel_ || chunk_ != other.chunk_ || reorders() != other.reorders()) {
    return false;
  }
  if (split_ == other.split_) {
    return true;
  }
  if (reorders() &&
      (split_->outer != other.split_->outer || split_->inner != other.split_->inner)) {
    return false;
  }
  return split_ && other.split_ ? split_->places == other.split_->places
                                : is_in_rank_order() && other.is_in_rank_order();
}

}  // namespace lazyshard
