#pragma once

#include <span>

#include "csrc/tensor/shard.h"

namespace lazyshard {

// Shards that are gathered together, into one buffer. Every rank sends a full chunk of each.
class Parcel {
 public:
  struct Member {
    ShardPtr shard;
    int64_t whole_offset;  // Where it goes in the buffer, which has room for its own dtype.
    at::Tensor home;       // This rank's chunk, padding included.
    at::Tensor sent;       // What travels: `home`, or a copy, perhaps of a narrower dtype.
    int64_t sent_version = -1;

    // Where `rank`'s chunk lands.
    Span chunk_in(const at::Tensor& buffer, int rank) const {
      const auto size = static_cast<int64_t>(sent.nbytes());
      return {span_of(buffer).data + whole_offset + rank * size, size};
    }
  };

  // Sets the dtype in which each member travels. See Note [Lazy casts].
  void send_as(std::span<const c10::ScalarType> dtypes);
  // Brings the copies up to date with the homes. Only at a fence.
  void refresh();

  c10::Device device() const { return members.front().shard->device; }

  // The short members of what is sent lie as packed_offsets() says.
  std::vector<Member> members;
  int64_t bytes = 0;
};

}  // namespace lazyshard
