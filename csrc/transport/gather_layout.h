#pragma once

#include "csrc/store/stored_shard.h"
#include "csrc/transport/homes.h"

namespace lazyshard {

// Shards that are gathered together, into one buffer. It changes only at a fence.
struct GatherLayout {
  struct Member {
    const StoredShard* shard;
    int64_t whole_offset;          // Where it goes in the buffer,
    c10::ScalarType gather_dtype;  // which has room for this dtype: its own, or mixed precision's.
    Home home;
    int64_t cast_generation = -1;
  };

  // Brings the homes' casts up to date.
  void refresh() {
    for (auto& [shard, offset, dtype, home, generation] : members) {
      if (home.cast.defined() && shard->is_home_current() &&
          std::exchange(generation, shard->generation()) != shard->generation()) {
        home.cast.copy_(home.chunk);
      }
    }
  }

  c10::Device device() const { return members.front().shard->device; }

  std::vector<Member> members;
  int64_t bytes = 0;
  // The homes of all ranks, laid out as a gather would leave them, if this rank can see them.
  at::Tensor view;
};

}  // namespace lazyshard
