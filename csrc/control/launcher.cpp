#include "csrc/control/launcher.h"

#include <c10/core/InferenceMode.h>

#include "csrc/device/no_dispatch_guard.h"

namespace lazyshard {

void Launcher::Queue::serve() {
  const c10::InferenceMode may_write_any_tensor;
  const NoDispatchGuard hidden;
  std::unique_lock lock(mutex);
  while (true) {
    changed.wait(lock, [&] { return is_stopping || !jobs.empty(); });
    if (is_stopping) {
      break;
    }
    std::function<void()> job = std::move(jobs.front());
    jobs.pop_front();
    lock.unlock();
    std::exchange(job, {})();
    lock.lock();
  }
  has_stopped = true;
  changed.notify_all();
}

void Launcher::push(std::function<void()> job) {
  const std::lock_guard lock(queue_->mutex);
  if (!thread_.joinable() && !queue_->is_stopping) {
    thread_ = std::thread([queue = queue_] { queue->serve(); });
  }
  queue_->jobs.push_back(std::move(job));
  queue_->changed.notify_all();
}

void Launcher::stop() {
  constexpr std::chrono::seconds kTimeToStop{2};
  std::unique_lock lock(queue_->mutex);
  queue_->is_stopping = true;
  queue_->changed.notify_all();
  if (!thread_.joinable()) {
    return;
  }
  if (queue_->changed.wait_for(lock, kTimeToStop, [&] { return queue_->has_stopped; })) {
    thread_.join();
  } else {
    thread_.detach();
  }
}

}  // namespace lazyshard
