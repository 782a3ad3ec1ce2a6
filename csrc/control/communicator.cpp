#include "csrc/control/communicator.h"

#include <c10/core/DeviceGuard.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "csrc/control/transfer.h"

namespace lazyshard {

Communicator::Communicator(BackendPtr backend, c10::Device device, bool may_abort)
    : backend_(std::move(backend)),
      device_(device),
      may_abort_(may_abort),
      is_gloo_(backend_->getBackendName() == "gloo") {}

Communicator::~Communicator() {
  if (!may_abort_ && !has_ended_) {
    abandon();  // The destructor of torch's NCCL backend would abort it.
  }
}

int Communicator::rank() const { return backend_->getRank(); }

int Communicator::size() const { return backend_->getSize(); }

void Communicator::check_not_given_up() {
  TORCH_CHECK_WITH(DistError, refusal_.empty(), "lazyshard: ", refusal_);
}

WorkPtr Communicator::launch(Launch collective) {
  std::unique_lock lock(mutex_);
  check_not_given_up();
  ++launching_;
  lock.unlock();
  WorkPtr work = collective(*backend_);  // If it throws, nobody knows what runs, so it stays busy.
  WorkPtr earlier = is_gloo_ ? nullptr : work;  // gloo has no abort, and its work holds tensors.
  lock.lock();
  --launching_;
  earlier.swap(last_);
  lock.unlock();
  return work;
}

void Communicator::run(Launch collective) {
  const WorkPtr work = launch(collective);
  while (is_gloo() && !poll_for_a_tick([&] { return work->isCompleted(); })) {
    const std::lock_guard lock(mutex_);
    check_not_given_up();
  }
  work->wait();
}

bool Communicator::is_busy() {
  const std::lock_guard lock(mutex_);
  try {
    const c10::DeviceGuard on_device(device_);
    return launching_ > 0 || (last_ && !last_->isCompleted());
  } catch (const std::exception&) {
    return true;
  }
}

void Communicator::give_up(const std::string& reason) {
  const std::lock_guard lock(mutex_);
  if (refusal_.empty()) {
    refusal_ = reason;
  }
}

void Communicator::abandon() const {
  static std::mutex mutex;
  static auto* const abandoned = new std::vector<BackendPtr>;
  const std::lock_guard lock(mutex);
  abandoned->push_back(backend_);
}

void Communicator::abort() {
  if (may_abort_) {
    end(&c10d::Backend::abort);
  }
}

void Communicator::shut_down() { end(&c10d::Backend::shutdown); }

void Communicator::end(void (c10d::Backend::*ending)()) {
  give_up("this rank has left the job.");
  const std::lock_guard lock(ending_);
  if (!std::exchange(has_ended_, true)) {
    const c10::DeviceGuard on_device(device_);  // A new thread would open the first device.
    (backend_.get()->*ending)();
  }
}

}  // namespace lazyshard
