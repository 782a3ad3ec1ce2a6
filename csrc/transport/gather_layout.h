#pragma once

#include <span>

#include "csrc/store/stored_shard.h"

namespace lazyshard {

// What a whole tensor takes up in a buffer of gathered ones.
inline int64_t gathered_size(const ChunkLayout& layout, c10::ScalarType dtype, c10::Device device) {
  return round_up(layout.padded_numel() * size_of(dtype), alignment_on(device));
}

// Shards that are gathered together, into one buffer. Every owner sends a full chunk of each. It
// changes only at a fence, when no transport is using it.
class GatherLayout {
 public:
  struct Member {
    const StoredShard* shard;
    int64_t whole_offset;          // Where it goes in the buffer,
    c10::ScalarType gather_dtype;  // which has room for this dtype: its own, or mixed precision's.
    at::Tensor home;               // This rank's chunk, padding included.
    at::Tensor sent;               // What travels: `home`, or a copy, perhaps of a narrower dtype.
    int64_t sent_generation = -1;

    // Where `rank`'s chunk lands.
    Span chunk_in(const at::Tensor& buffer, int rank) const {
      const int64_t size = shard->layout.padded_length(rank) * sent.element_size();
      return {span_of(buffer).data + whole_offset + shard->layout.place(rank) * size, size};
    }
  };

  // Sets the dtype in which each member travels. See Note [Lazy casts].
  void send_as(std::span<const c10::ScalarType> dtypes);
  // Brings the copies up to date with the homes.
  void refresh();

  c10::Device device() const { return members.front().shard->device; }
  bool is_offloaded() const { return members.front().shard->offloaded; }
  // What this rank sends, with each member aligned.
  int64_t sent_bytes() const;

  // The short members of what is sent lie as packed_offsets() says.
  std::vector<Member> members;
  int64_t bytes = 0;
  // The homes of all ranks, laid out as a gather would leave them, if this rank can see them.
  at::Tensor view;
};

}  // namespace lazyshard
