#pragma once

#include <c10/util/FunctionRef.h>

#include "csrc/runtime/gather/unit.h"

namespace lazyshard {

// One model's gathered units, in one arena of fixed size that is allocated once. Users know it
// as the window. Eviction is the reshard. The context's lock guards it.
// See Note [Stream lifetime].
class GatherCache {
 public:
  GatherCache(int64_t capacity, c10::Device device) : capacity_(capacity), device_(device) {}
  ~GatherCache() { clear(); }

  // Gives `unit` a buffer, evicting the units of least worth among those that `may_evict` allows.
  // False, with nothing changed, if that cannot make room.
  bool admit(Unit& unit, c10::function_ref<bool(const Unit&)> may_evict);

  // The same for a unit that an op needs now, or else returns one that has to arrive first. If the
  // op needs more at once than the arena holds, the buffer is outside it.
  Unit* make_room(Unit& unit);

  void evict(Unit& unit);
  // Evicts what is not pinned, and frees the buffer if that is everything.
  void clear();

  const std::vector<Unit*>& residents() const { return residents_; }
  int64_t count_evictions() const { return evictions_; }
  // Those that have used any part of it, since the next unit may lie anywhere.
  StreamUses& streams() { return streams_; }

 private:
  static int64_t worth_of(const Unit& resident, std::span<const Unit* const> cycle);
  void enter(Unit& unit, at::Tensor buffer, int64_t offset);
  void evict_unpinned();

  const int64_t capacity_;
  const c10::Device device_;
  at::Tensor arena_;
  StreamUses streams_;
  std::vector<Unit*> residents_;
  int64_t evictions_ = 0;
};

}  // namespace lazyshard
