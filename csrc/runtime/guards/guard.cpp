#include "csrc/runtime/guards/guard.h"

#include <c10/util/Exception.h>

#include <mutex>
#include <unordered_map>

namespace lazyshard {
namespace {

struct HeldGuards {
  std::mutex mutex;
  std::unordered_map<int64_t, std::unique_ptr<Guard>> by_handle;
  int64_t count = 0;
};

HeldGuards& held_guards() {
  static auto* held = new HeldGuards();  // Never destroyed: the contexts have closed by then.
  return *held;
}

}  // namespace

int64_t hold_guard(std::unique_ptr<Guard> guard) {
  HeldGuards& held = held_guards();
  const std::lock_guard lock(held.mutex);
  held.by_handle.emplace(++held.count, std::move(guard));
  return held.count;
}

void enter_guard(int64_t handle) {
  std::unique_lock lock(held_guards().mutex);
  Guard& guard = *held_guards().by_handle.at(handle);
  lock.unlock();
  try {
    guard.enter();
  } catch (...) {
    leave_guard(handle, false);
    throw;
  }
}

int64_t open_guard(std::unique_ptr<Guard> guard) {
  const int64_t handle = hold_guard(std::move(guard));
  enter_guard(handle);
  return handle;
}

void leave_guard(int64_t handle, bool completed) {
  std::unique_lock lock(held_guards().mutex);
  TORCH_CHECK_VALUE(0 < handle && handle <= held_guards().count, "lazyshard: ", handle,
                    " is not a handle. Pass the number that the enter op returned.");
  const auto entry = held_guards().by_handle.extract(handle);
  lock.unlock();
  if (entry) {
    entry.mapped()->leave(completed);
  }
}

}  // namespace lazyshard
