#include "csrc/device/streams.h"

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>

#include "csrc/device/no_dispatch_guard.h"

namespace lazyshard {
namespace {

c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

void wait_for_stream(c10::Stream waiter, c10::Stream other) {
  c10::Event event(other.device_type());
  event.record(other);
  event.block(waiter);
}

}  // namespace

void StreamUses::note_current_stream(c10::Device device) {
  const c10::Stream stream = current_stream(device);
  if (std::find(streams_.begin(), streams_.end(), stream) != streams_.end()) {
    return;
  }
  if (!streams_.empty()) {
    wait_for_stream(stream, streams_.front());
  }
  streams_.push_back(stream);
}

void StreamUses::retire(const at::Tensor& buffer) {
  for (const c10::Stream stream : streams_) {
    const c10::Stream current = current_stream(stream.device());
    if (stream != current) {
      const NoDispatchGuard hidden;
      wait_for_stream(current, stream);
      buffer.record_stream(stream);
    }
  }
  streams_.clear();
}

StreamPoint mark_stream(c10::Device device) {
  if (device.is_cpu()) {
    return nullptr;
  }
  auto event = std::make_shared<c10::Event>(device.type());
  event->record(current_stream(device));
  return event;
}

at::Tensor compute_to_host(c10::Device device, const StreamPoint& point,
                           c10::function_ref<at::Tensor()> compute) {
  if (device.is_cpu()) {
    return compute();
  }
  const c10::Stream side = c10::impl::VirtualGuardImpl(device.type())
                               .getStreamFromGlobalPool(device, /*isHighPriority=*/true);
  const c10::StreamGuard on_side(side);
  point->block(side);
  return compute().cpu();
}

}  // namespace lazyshard
