#pragma once

#include <c10/macros/Macros.h>

#include <cstdint>

namespace lazyshard {

// One gradient's place in a bucket. A bucket has a row for each rank, and each row gets the same
// range of that rank's chunk of the gradient.
struct PackedRange {
  int64_t numel;   // Of the whole gradient; 0 if it is missing.
  int64_t chunk;   // How far one rank's elements are from the next rank's.
  int64_t begin;   // Where the range starts in a chunk,
  int64_t length;  // and its length.
  int64_t column;  // Where it starts in a row.
};

struct PackedElement {
  int64_t from;  // In the gradient; -1 for padding, which is zero.
  int64_t to;    // In the bucket.
};

// Where element `index` of `range.length` times the number of ranks comes from and goes.
C10_HOST_DEVICE constexpr PackedElement locate(const PackedRange& range, int64_t row_length,
                                               int64_t index) {
  const int64_t row = index / range.length;
  const int64_t offset = index - row * range.length;
  const int64_t from = row * range.chunk + range.begin + offset;
  return {from < range.numel ? from : -1, row * row_length + range.column + offset};
}

}  // namespace lazyshard
