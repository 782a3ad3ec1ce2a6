#include "csrc/control/communicator.h"

#include <c10/core/DeviceGuard.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace lazyshard {

Communicator::Communicator(BackendPtr backend, c10::Device device, bool may_abort)
    : backend_(std::move(backend)), device_(device), may_abort_(may_abort) {}

Communicator::~Communicator() = default;

int Communicator::rank() const { return backend_->getRank(); }

int Communicator::size() const { return backend_->getSize(); }

bool Communicator::is_gloo() const { return backend_->getBackendName() == "gloo"; }

WorkPtr Communicator::launch(Launch collective) {
  ++open_;  // First, so that whoever gives up either sees this launch or stops it.
  if (given_up_) {
    note_end();
    C10_THROW_ERROR(DistError, "lazyshard: " + reason_);
  }
  return collective(*backend_);
}

void Communicator::give_up(const std::string& reason) {
  reason_ = reason;
  given_up_ = true;
}

void Communicator::abort() {
  if (may_abort_) {
    end(&c10d::Backend::abort);
  }
}

void Communicator::shut_down() { end(&c10d::Backend::shutdown); }

void Communicator::end(void (c10d::Backend::*ending)()) {
  given_up_ = true;
  const std::lock_guard lock(ending_);
  if (!std::exchange(has_ended_, true)) {
    const c10::DeviceGuard on_device(device_);  // A new thread would open the first device.
    (backend_.get()->*ending)();
  }
}

}  // namespace lazyshard
