#pragma once

#include <c10/util/ScopeExit.h>

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "csrc/process/gil.h"
#include "csrc/process/interrupts.h"

namespace lazyshard {

// The context's lock; see Note [Threads and locks]. It is recursive, and a reader gives it up while
// it waits for data, so that other threads go on reading. Writes and fences do not start until
// those readers are back: what a reader has asked for must still be there when the owners hear of
// it.
class ContextLock {
 public:
  void lock() { acquire(/*reading=*/false); }
  void lock_to_read() { acquire(/*reading=*/true); }

  // For the thread that holds it.
  bool is_nested() const { return depth_ > 1; }

  void unlock() {
    if (--depth_ == 0) {
      owner_.store({}, std::memory_order_relaxed);
      mutex_.unlock();
    }
  }

  // Runs `wait`, without the lock unless this thread holds it for more than one read.
  template <typename Wait>
  void while_waiting(Wait wait) {
    const WithoutGil released;
    if (depth_ > 1 || !reading_) {
      wait();
      return;
    }
    ++away_;
    unlock();
    const auto come_back = c10::make_scope_exit([&] {
      mutex_.lock();
      take(/*reading=*/true);
      --away_;
      changed_.notify_all();
    });
    wait();
  }

 private:
  void acquire(bool reading) {
    if (owner_.load(std::memory_order_relaxed) == std::this_thread::get_id()) {
      ++depth_;
      return;
    }
    if (mutex_.try_lock()) {
      if ((reading ? queued_ : away_) == 0) {
        return take(reading);
      }
      mutex_.unlock();
    }
    const WithoutGil released;  // The holder may need it.
    std::unique_lock lock(mutex_);
    if (reading) {
      // Or readers could keep a fence out. But a handler's own thread may be the reader that is
      // away.
      changed_.wait(lock, [&] { return queued_ == 0 || is_in_signal_handler(); });
    } else if (away_ > 0) {
      ++queued_;
      changed_.wait(lock, [&] { return away_ == 0; });
      --queued_;
      changed_.notify_all();
    }
    lock.release();
    take(reading);
  }

  void take(bool reading) {
    owner_.store(std::this_thread::get_id(), std::memory_order_relaxed);
    depth_ = 1;
    reading_ = reading;
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<std::thread::id> owner_;
  int depth_ = 0;
  bool reading_ = false;
  int away_ = 0;    // Readers that are waiting for data.
  int queued_ = 0;  // Writers that are waiting for those.
};

}  // namespace lazyshard
