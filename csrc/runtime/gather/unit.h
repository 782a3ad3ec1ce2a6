#pragma once

#include <array>

#include "csrc/runtime/shard.h"
#include "csrc/transport/transport.h"

namespace lazyshard {

class GatherCache;

// A unit's state while it is gathered.
struct CacheEntry {
  at::Tensor buffer;
  int64_t offset = -1;               // In the cache's arena, or -1 if it did not fit there.
  std::vector<int64_t> generations;  // Of the members, in the buffer or on their way there.
  std::vector<c10::ScalarType> dtypes;
  std::shared_ptr<Transfer> arriving;
  std::vector<ReadTarget> targets;  // What that brings,
  bool is_request = false;          // and whether the owners have been asked for it.
  std::mutex polling;               // Several threads may wait for it, and one at a time drives it.
  bool unread = false;              // It was gathered and no op has read it yet.
  bool is_rider = false;            // It rode on a fence, and is yet to be counted.
  int pins = 0;
  int64_t last_use = 0;
};

// Parameters that are gathered together. The context's lock guards it.
struct Unit {
  int64_t id = 0;
  std::string name;
  std::vector<ShardPtr> shards;  // In the order of the layout's members.
  GatherLayout layout;
  Transport* transport = nullptr;
  GatherCache* cache = nullptr;
  std::shared_ptr<Counters> counters;
  std::array<Unit*, 2> successor{};  // What came next last time, in forward and in backward.
  int laps = 0;                      // How often this epoch's ops have come to it, up to a limit.
  CacheEntry entry;

  // A member leaves when it is freed everywhere, or sharded again as part of another unit.
  bool contains(const Shard& shard) const { return shard.gather.unit == this && shard.has_home(); }
  const GatherLayout::Member& member(const Shard& shard) const {
    return layout.members[shard.gather.index];
  }
  // Whether the peers' devices copy from its home, which is then no memory of the allocator's.
  static bool is_pulled(const Shard& shard) {
    const Unit* unit = shard.gather.unit;
    return unit != nullptr && unit->contains(shard) && !unit->member(shard).home.chunks.empty();
  }
  // The dtype in which the member at `index` should travel.
  c10::ScalarType wanted_dtype(size_t index) const {
    const Shard& shard = *shards[index];
    const c10::ScalarType room = layout.members[index].gather_dtype;
    const bool narrows = room == shard.dtype && size_of(shard.gather.wanted_as) < shard.itemsize();
    return narrows ? shard.gather.wanted_as : room;
  }
  bool is_current(const Shard& shard) const {
    return entry.buffer.defined() && entry.generations[shard.gather.index] == shard.generation();
  }
  // Whether a reader that wants `dtype` can be served: as it is, or by a cast from the shard's own.
  bool holds(const Shard& shard, c10::ScalarType dtype) const {
    const size_t index = shard.gather.index;
    return is_current(shard) &&
           (entry.dtypes[index] == dtype || entry.dtypes[index] == shard.dtype);
  }
  // Where a member's whole tensor is in `memory`: the entry's buffer, or the layout's view.
  std::byte* place_of(const Shard& shard, const at::Tensor& memory) const {
    return span_of(memory).data + member(shard).whole_offset;
  }
};

}  // namespace lazyshard
