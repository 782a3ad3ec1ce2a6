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

// One rank's row of that.
struct PackedRow {
  int64_t from;   // Where it starts in the gradient,
  int64_t to;     // and in the bucket.
  int64_t count;  // How many elements the gradient has for it. The rest are zeros.
};

C10_HOST_DEVICE constexpr PackedRow locate(const PackedRange& range, int64_t row_length,
                                           int64_t row) {
  const int64_t from = row * range.chunk + range.begin;
  const int64_t left = range.numel > from ? range.numel - from : 0;
  return {left > 0 ? from : 0, row * row_length + range.column,
          left < range.length ? left : range.length};
}

}  // namespace lazyshard
