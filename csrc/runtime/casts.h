#pragma once

#include <map>

#include "csrc/tensor/cast_storage.h"

namespace lazyshard {

// The lazy casts that this rank has made, by source. See Note [Lazy casts].
class Casts {
 public:
  using Live = std::vector<c10::intrusive_ptr<CastStorage>>;

  void add(const c10::intrusive_ptr<CastStorage>& cast) {
    auto& casts = by_source_[cast->source().shard().id];
    std::erase_if(casts, [](const auto& other) { return other.expired(); });
    casts.emplace_back(cast);
  }

  // Forgets the casts of one shard, or of all, and returns those that are still in use.
  Live take(const Shard& source) {
    Live live;
    if (const auto entry = by_source_.extract(source.id)) {
      for (const auto& weak : entry.mapped()) {
        keep_if_live(weak, live);
      }
    }
    return live;
  }

  Live take_all() {
    Live live;
    for (const auto& [id, casts] : std::exchange(by_source_, {})) {
      for (const auto& weak : casts) {
        keep_if_live(weak, live);
      }
    }
    return live;
  }

 private:
  using Weak = c10::weak_intrusive_ptr<CastStorage>;

  static void keep_if_live(const Weak& weak, Live& live) {
    if (auto cast = weak.lock()) {
      live.push_back(std::move(cast));
    }
  }

  std::map<int64_t, std::vector<Weak>> by_source_;
};

}  // namespace lazyshard
