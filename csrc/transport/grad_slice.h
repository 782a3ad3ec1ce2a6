#pragma once

#include "csrc/device/memory.h"
#include "csrc/tensor/chunk_layout.h"

namespace lazyshard {

// The same range of every rank's chunk of one gradient.
struct GradSlice {
  // This rank's whole gradient, flat and in shard order. Undefined counts as zero. On the CPU it is
  // in the dtype in which it travels.
  at::Tensor dense;
  at::Tensor out;  // This rank's shard of the average. Undefined if it is not wanted.
  c10::ScalarType sent_as;
  ChunkLayout layout;
  int64_t begin;
  int64_t length;
  bool accumulate;

  // The range may pass the end of a short chunk.
  int64_t length_on(int rank) const {
    return std::clamp<int64_t>(layout.length(rank) - begin, 0, length);
  }
  int64_t bytes_on(int rank) const { return length_on(rank) * size_of(sent_as); }
  Span dense_for(int rank) const {
    return {span_of(dense).data + (layout.begin(rank) + begin) * size_of(sent_as), bytes_on(rank)};
  }
  at::Tensor out_on(int rank) const {
    return out.narrow(0, std::min(begin, out.numel()), length_on(rank));
  }
};

}  // namespace lazyshard
