#pragma once

#include <array>

#include "csrc/transport/collectives.h"

namespace lazyshard {

class Window;

// What the ranks are doing between two fences.
enum class Phase { kForward, kBackward, kScope };

// Parameters that are gathered together.
struct Unit {
  int64_t id = 0;
  std::string name;
  Parcel parcel;
  Collectives* collectives = nullptr;
  Window* window = nullptr;
  std::shared_ptr<Counters> counters;
  at::Tensor mapping;  // Every rank's chunks side by side, if this rank can see them all.
  std::array<Unit*, 2> successor{};  // What came next last time, in forward and in backward.

  // While it is gathered:
  at::Tensor buffer;
  int64_t place = -1;             // Its offset in the window, or -1 if it did not fit.
  std::vector<int64_t> editions;  // Of the members, in the buffer or on their way there.
  std::vector<c10::ScalarType> dtypes;
  std::shared_ptr<Transfer> arriving;
  std::mutex polling;   // Several threads may wait for `arriving`, and one at a time drives it.
  int slot = -1;        // Of the plan, if it is arriving on the planned lane.
  bool unused = false;  // It was gathered and no op has read it yet.
  int pins = 0;
  int64_t last_use = 0;

  // A member leaves when it is freed everywhere or sharded again with other company.
  bool seats(const Shard& shard) const { return shard.unit == this; }
  const Parcel::Member& member(const Shard& shard) const { return parcel.members[shard.seat]; }
  bool is_current(const Shard& shard) const {
    return buffer.defined() && editions[shard.seat] == shard.edition;
  }
  // Whether a reader that wants `dtype` can be served: as it is, or by a cast from the shard's own.
  bool holds(const Shard& shard, c10::ScalarType dtype) const {
    return is_current(shard) && (dtypes[shard.seat] == dtype || dtypes[shard.seat] == shard.dtype);
  }
  // Where a member's whole tensor is in `memory`, the buffer or the mapping.
  std::byte* place_of(const Shard& shard, const at::Tensor& memory) const {
    return span_of(memory).data + member(shard).whole_offset;
  }
};

}  // namespace lazyshard
