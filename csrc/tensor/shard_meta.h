#pragma once

#include <string>

#include "csrc/device/memory.h"
#include "csrc/device/streams.h"
#include "csrc/tensor/chunk_layout.h"

namespace lazyshard {

// What never changes about a sharded tensor.
struct ShardMeta {
  const std::string name;
  const ChunkLayout layout;
  const c10::ScalarType dtype;
  const c10::Device device;
  const bool offloaded;  // The shard is on the host, and the tensor is not.

  int64_t itemsize() const { return size_of(dtype); }
  int64_t whole_bytes() const { return layout.numel() * itemsize(); }
  int64_t chunk_bytes() const { return layout.chunk() * itemsize(); }
  // Where `rank`'s elements lie in a whole tensor of dtype `as`.
  Span part_of(std::byte* whole, int rank, c10::ScalarType as) const {
    return {whole + layout.begin(rank) * size_of(as), layout.length(rank) * size_of(as)};
  }
};

// A whole tensor reduced to one number. One that was worked out on a device stays there.
struct Statistic {
  double on_host = 0;
  at::Tensor on_device{};
  StreamPoint ready{};
};

}  // namespace lazyshard
