#pragma once

#include <map>

#include "csrc/runtime/cast_storage.h"

namespace lazyshard {

struct Runtime;

// The lazy casts that must take buffers of their own before their sources are written. See Note
// [Lazy casts]. The context's lock guards it.
class Casts {
 public:
  explicit Casts(Runtime& runtime) : runtime_(runtime) {}

  void add(const c10::intrusive_ptr<CastStorage>& cast);

  void make_plain(CastStorage& cast);
  void make_plain(const Shard& source);
  void make_all_plain();

 private:
  using WeakCasts = std::vector<c10::weak_intrusive_ptr<CastStorage>>;

  void make_plain(const WeakCasts& casts);

  Runtime& runtime_;
  std::map<int64_t, WeakCasts> by_source_;
};

}  // namespace lazyshard
