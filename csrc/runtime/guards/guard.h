#pragma once

#include <cstdint>
#include <memory>

namespace lazyshard {

// A state of the program that lasts from one call to another.
class Guard {
 public:
  virtual ~Guard() = default;

  // Each is called once at most, and leave() also after an enter() that threw. `completed` is false
  // if an exception ends the guard.
  virtual void enter() = 0;
  virtual void leave(bool completed) = 0;
};

// Ops hold guards by number and not as a custom class, whose methods would keep the GIL while they
// wait for a lock. A caller that has the number before it enters can always leave, even if Ctrl-C
// comes just as a call returns.
int64_t hold_guard(std::unique_ptr<Guard> guard);
// If it throws, the guard has been left.
void enter_guard(int64_t handle);
// Both of those.
int64_t open_guard(std::unique_ptr<Guard> guard);
// It does nothing for a guard that has been left, and refuses a number that no guard has had.
void leave_guard(int64_t handle, bool completed);

}  // namespace lazyshard
