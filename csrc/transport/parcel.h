#pragma once

#include <span>

#include "csrc/tensor/shard.h"

namespace lazyshard {

// Shards that are gathered together, into one buffer. Every owner sends a full chunk of each.
class Parcel {
 public:
  struct Member {
    ShardPtr shard;
    int64_t whole_offset;  // Where it goes in the buffer,
    c10::ScalarType room;  // which has room for this dtype: its own, or mixed precision's.
    at::Tensor home;       // This rank's chunk, padding included.
    at::Tensor sent;       // What travels: `home`, or a copy, perhaps of a narrower dtype.
    int64_t sent_edition = -1;

    // The dtype in which it should travel.
    c10::ScalarType wanted() const {
      return room == shard->dtype && size_of(shard->wanted_as) < shard->itemsize ? shard->wanted_as
                                                                                 : room;
    }
    // Where `rank`'s chunk lands.
    Span chunk_in(const at::Tensor& buffer, int rank) const {
      const int64_t size = shard->layout.padded_length(rank) * sent.element_size();
      return {span_of(buffer).data + whole_offset + shard->layout.place(rank) * size, size};
    }
  };

  // Sets the dtype in which each member travels. See Note [Lazy casts].
  void send_as(std::span<const c10::ScalarType> dtypes);
  // Brings the copies up to date with the homes. Only at a fence.
  void refresh();

  c10::Device device() const { return members.front().shard->device; }
  bool is_offloaded() const { return members.front().shard->offloaded; }
  // What this rank sends, with each member aligned.
  int64_t sent_bytes() const;

  // The short members of what is sent lie as packed_offsets() says.
  std::vector<Member> members;
  int64_t bytes = 0;
};

}  // namespace lazyshard
