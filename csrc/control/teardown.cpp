#include "csrc/control/teardown.h"

#include <functional>
#include <future>
#include <thread>
#include <utility>

namespace lazyshard {
namespace {

// Ending one can wait for a peer, and this rank has to exit even if that never answers.
constexpr std::chrono::seconds kTimeToEnd{10};

// Ending one communicator may wait for the kernels of another, so each gets a thread. Its error, if
// any, is of no use to a job that has ended.
std::future<void> in_background(CommunicatorPtr communicator,
                                std::function<void(Communicator&)> end) {
  std::packaged_task<void()> task(
      [end = std::move(end), communicator = std::move(communicator)]() mutable {
        end(*std::exchange(communicator, {}));
      });
  std::future<void> ended = task.get_future();
  std::thread(std::move(task)).detach();
  return ended;
}

void abort_if_busy_at(std::chrono::steady_clock::time_point time, Communicator& communicator) {
  if (communicator.is_busy()) {
    std::this_thread::sleep_until(time);
  }
  if (communicator.is_busy()) {
    communicator.abort();
  }
}

}  // namespace

void Teardown::add(CommunicatorPtr communicator) {
  const std::lock_guard lock(mutex_);
  communicators_.push_back(std::move(communicator));
}

void Teardown::after_failure(const std::string& reason) {
  const std::lock_guard lock(mutex_);
  if (communicators_.empty() || may_have_aborted_.exchange(true)) {
    return;
  }
  end_of_grace_ = std::chrono::steady_clock::now() + grace_;
  for (const CommunicatorPtr& communicator : communicators_) {
    communicator->give_up(reason);
    in_background(communicator, [was_busy = was_busy_, time = end_of_grace_](Communicator& each) {
      if (each.is_busy()) {
        *was_busy = true;
        abort_if_busy_at(time, each);
      }
    });
  }
}

void Teardown::close(bool together) {
  std::vector<std::future<void>> endings;
  {
    const std::lock_guard lock(mutex_);
    const auto end = [shuts_down = together && !may_have_aborted_,
                      time = end_of_grace_](Communicator& communicator) {
      if (shuts_down) {
        communicator.shut_down();
      } else {
        abort_if_busy_at(time, communicator);
        communicator.abort();
      }
    };
    for (CommunicatorPtr& communicator : std::exchange(communicators_, {})) {
      endings.push_back(in_background(std::move(communicator), end));
    }
  }
  const auto deadline = std::chrono::steady_clock::now() + kTimeToEnd;
  for (const std::future<void>& ending : endings) {
    ending.wait_until(deadline);
  }
}

}  // namespace lazyshard
