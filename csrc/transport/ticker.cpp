#include "csrc/transport/ticker.h"

#include <c10/util/ScopeExit.h>

#include "csrc/transport/transfer.h"

namespace lazyshard {
namespace {

// Waking the thread costs more than a short wait, so it keeps ticking through short pauses.
constexpr int kTicksBeforeSleep = 100;

}  // namespace

Ticker::~Ticker() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

bool Ticker::wait(c10d::Work& work) {
  std::unique_lock lock(mutex_);
  const auto waiter = waiters_.insert(waiters_.end(), {&work});
  if (std::exchange(idle_ticks_, 0) >= kTicksBeforeSleep) {
    wake_.notify_one();
  }
  lock.unlock();
  const auto leave = c10::make_scope_exit([&] {
    lock.lock();
    waiters_.erase(waiter);
  });
  return work.wait(kForever);
}

void Ticker::run() {
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    wake_.wait_for(lock, kTick);
    for (Waiter& waiter : waiters_) {
      if (std::exchange(waiter.seen, true)) {
        waiter.work->abort();
      }
    }
    if (waiters_.empty() && ++idle_ticks_ >= kTicksBeforeSleep) {
      wake_.wait(lock, [&] { return stopping_ || idle_ticks_ == 0; });
    }
  }
}

}  // namespace lazyshard
