// Stands in for driver.cpp where CUDA's headers are missing, or torch has no CUDA.

#include "csrc/device/fast_paths.h"

namespace lazyshard {

std::optional<c10::Stream> try_create_stream(c10::Device /*device*/) { return std::nullopt; }

PeerDriver* built_in_peer_driver(c10::Device /*device*/) { return nullptr; }

}  // namespace lazyshard
