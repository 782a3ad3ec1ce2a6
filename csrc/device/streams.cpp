#include "csrc/device/streams.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <map>

#include "csrc/compat/streams.h"
#include "csrc/device/fast_paths.h"
#include "csrc/device/memory.h"
#include "csrc/device/no_dispatch_guard.h"

namespace lazyshard {
namespace {

void wait_for_stream(c10::Stream waiter, c10::Stream other) {
  c10::Event event(other.device_type());
  event.record(other);
  event.block(waiter);
}

c10::Stream side_stream(Side side, c10::Device device) {
  static std::mutex mutex;
  static auto* streams =
      new std::map<std::tuple<Side, c10::DeviceType, c10::DeviceIndex>, c10::Stream>();
  const std::lock_guard lock(mutex);
  const std::tuple key{side, device.type(), device.index()};
  if (!streams->contains(key)) {
    const std::optional<c10::Stream> own = try_create_stream(device);
    const c10::impl::VirtualGuardImpl generic(device.type());
    streams->emplace(key, own ? *own : generic.getNewStream(device, /*priority=*/-1));
  }
  return streams->at(key);
}

}  // namespace

std::optional<c10::Stream> current_stream(c10::Device device) {
  if (device.is_cpu()) {
    return std::nullopt;
  }
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

bool is_capturing(c10::Device device) {
  if (device.is_cpu()) {
    return false;
  }
  const c10::Stream stream = *current_stream(device);
  const std::optional<bool> answer = compat::is_capturing(stream);
  return answer ? *answer : driver_is_capturing(stream);
}

StreamPoint mark_stream(c10::Device device) {
  if (device.is_cpu()) {
    return nullptr;
  }
  auto event = std::make_shared<c10::Event>(device.type());
  event->record(*current_stream(device));
  return event;
}

void wait_for(const StreamPoint& point) {
  if (point) {
    point->block(*current_stream(point->device()));
  }
}

void record_current_stream(const at::Tensor& tensor) {
  if (tensor.defined() && !tensor.is_cpu()) {
    const NoDispatchGuard hidden;
    tensor.record_stream(*current_stream(tensor.device()));
  }
}

void StreamUses::note_current_stream(c10::Device device) {
  const c10::Stream stream = *current_stream(device);
  if (std::find(streams_.begin(), streams_.end(), stream) != streams_.end()) {
    return;
  }
  if (!streams_.empty()) {
    wait_for_stream(stream, streams_.front());
  }
  streams_.push_back(stream);
}

void StreamUses::overtake(c10::Device device) {
  note(device);
  for (const c10::Stream stream : streams_) {
    if (const c10::Stream current = *current_stream(device); stream != current) {
      wait_for_stream(current, stream);
    }
  }
}

void StreamUses::hold_until(const StreamPoint& point) const {
  for (const c10::Stream stream : streams_) {
    if (point && stream != current_stream(stream.device())) {
      point->block(stream);
    }
  }
}

void StreamUses::record(const at::Tensor& buffer) const {
  for (const c10::Stream stream : streams_) {
    const NoDispatchGuard hidden;
    buffer.record_stream(stream);
  }
}

OnSideStream::OnSideStream(Side side, c10::Device device, const StreamPoint& after) {
  if (!device.is_cpu()) {
    const c10::Stream stream = side_stream(side, device);
    guard_.reset_stream(stream);
    if (after) {
      after->block(stream);
    }
  }
}

at::Tensor Scratch::take(int64_t size) {
  if (!memory_.defined() || memory_.numel() < size) {
    const OnSideStream on_side(side_, device_, nullptr);
    memory_.reset();
    memory_ = allocate_bytes(size, device_);
    free = mark_stream(device_);
  }
  return memory_.narrow(0, 0, size);
}

}  // namespace lazyshard
