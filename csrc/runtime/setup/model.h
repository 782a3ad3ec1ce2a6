#pragma once

#include "csrc/runtime/gather/gather_cache.h"

namespace lazyshard {

// The units that one call to shard() made, and the cache that they share.
struct Model {
  std::shared_ptr<Counters> counters;
  std::vector<std::unique_ptr<Unit>> units;
  std::unique_ptr<GatherCache> cache;

  bool is_in_use() const {
    return std::ranges::any_of(units, [](const std::unique_ptr<Unit>& unit) {
      return std::ranges::any_of(unit->shards,
                                 [&](const ShardPtr& shard) { return unit->contains(*shard); });
    });
  }
};

}  // namespace lazyshard
