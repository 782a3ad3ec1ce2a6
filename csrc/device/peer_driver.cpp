#include "csrc/device/peer_driver.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <bit>

#include "csrc/device/fast_paths.h"

namespace lazyshard {

// A device from outside torch, such as the simulator, gives its driver's address through an op.
PeerDriver* find_peer_driver(c10::Device device) {
  const std::string name = c10::DeviceTypeName(device.type(), true) + "::_lazyshard_peer_driver";
  if (const auto op = c10::Dispatcher::singleton().findSchema({name, ""})) {
    torch::jit::Stack stack;
    op->callBoxed(stack);
    return std::bit_cast<PeerDriver*>(stack.back().toInt());
  }
  return built_in_peer_driver(device);
}

}  // namespace lazyshard
