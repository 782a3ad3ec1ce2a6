#pragma once

#include <c10/util/FunctionRef.h>

#include "csrc/runtime/unit.h"

namespace lazyshard {

// One model's gathered units, in one buffer of fixed size that is allocated once. Eviction is the
// reshard. See Note [Stream lifetime].
class Window {
 public:
  Window(int64_t capacity, c10::Device device, Allocate allocate)
      : capacity_(capacity), device_(device), allocate_(std::move(allocate)) {}
  ~Window() { clear(); }

  // Gives `unit` a buffer, evicting what was used longest ago among the units that `may_evict`
  // allows. False, with nothing changed, if that cannot make room.
  bool admit(Unit& unit, c10::function_ref<bool(const Unit&)> may_evict);

  // For an op that needs more at once than the window holds: a buffer outside it.
  void admit_outside(Unit& unit);

  void evict(Unit& unit);
  // Evicts what is not pinned, and frees the buffer if that is everything.
  void clear();

  const std::vector<Unit*>& residents() const { return residents_; }
  // Those that have used any part of it, since the next unit may lie anywhere.
  StreamUses& streams() { return streams_; }

 private:
  void enter(Unit& unit, at::Tensor buffer, int64_t place);
  void evict_unpinned();

  const int64_t capacity_;
  const c10::Device device_;
  Allocate allocate_;
  at::Tensor arena_;
  StreamUses streams_;
  std::vector<Unit*> residents_;
};

}  // namespace lazyshard
