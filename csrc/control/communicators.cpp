#include "csrc/control/communicators.h"

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <thread>

namespace lazyshard {
namespace {

// An aborted kernel may let its peers' kernels finish with stale data, so they must hear of the
// failure first. The launches that this rank has begun get the same time to return.
constexpr std::chrono::seconds kTimeBeforeAbort{1};
// Ending one can wait for a peer, and this rank has to exit even if that never answers.
constexpr std::chrono::seconds kTimeToEnd{10};

}  // namespace

Communicators::Communicators() = default;

Communicators::~Communicators() = default;

void Communicators::add(BackendPtr backend) {
  const std::lock_guard lock(mutex_);
  open_.push_back(std::move(backend));
}

void Communicators::abort() {
  const std::lock_guard lock(mutex_);
  aborted_ = aborted_ || !open_.empty();
  end_all([](c10d::Backend& backend) {
    std::this_thread::sleep_for(kTimeBeforeAbort);
    backend.abort();
  });
}

void Communicators::close() {
  std::unique_lock lock(mutex_);
  end_all([](c10d::Backend& backend) { backend.shutdown(); });
  const std::vector<std::future<void>> endings = std::exchange(endings_, {});
  lock.unlock();
  const auto deadline = std::chrono::steady_clock::now() + kTimeToEnd;
  for (const std::future<void>& ending : endings) {
    ending.wait_until(deadline);  // Its error, if any, is of no use to a job that has ended.
  }
}

// Each on a thread of its own, since ending one may wait for the kernels of another.
void Communicators::end_all(void (*end)(c10d::Backend&)) {
  for (BackendPtr& backend : std::exchange(open_, {})) {
    std::packaged_task<void()> task(
        [end, backend = std::move(backend)]() mutable { end(*std::exchange(backend, {})); });
    endings_.push_back(task.get_future());
    std::thread(std::move(task)).detach();
  }
}

}  // namespace lazyshard
