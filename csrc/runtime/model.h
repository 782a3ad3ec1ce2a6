#pragma once

#include "csrc/runtime/window.h"

namespace lazyshard {

// The units that one call to shard() made, and the window that they share.
struct Model {
  std::shared_ptr<Counters> counters;
  std::vector<std::unique_ptr<Unit>> units;
  std::unique_ptr<Window> window;

  bool is_in_use() const {
    return std::ranges::any_of(units, [](const std::unique_ptr<Unit>& unit) {
      return std::ranges::any_of(unit->parcel.members, [&](const Parcel::Member& member) {
        return unit->seats(*member.shard);
      });
    });
  }
};

}  // namespace lazyshard
