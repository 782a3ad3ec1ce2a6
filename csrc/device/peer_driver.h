#pragma once

#include <span>

#include "csrc/device/memory.h"

namespace lazyshard {

// What a device needs so that the ranks of one host can read each other's memory. cuda/ has it for
// CUDA. A call that fails throws, and one that enqueues work uses the current stream.
class PeerDriver {
 public:
  struct Copy {
    std::byte* to;
    Span from;
  };

  virtual ~PeerDriver() = default;

  // Addresses, with no memory behind them yet. Sizes and places are multiples of the granularity.
  virtual int64_t granularity(c10::Device device) = 0;
  virtual Span reserve(c10::Device device, int64_t size) = 0;
  virtual void unreserve(c10::Device device, Span addresses) = 0;

  // Puts new memory at `place`, and returns a file descriptor for it. That memory lasts as long as
  // any process has it mapped.
  virtual int create(c10::Device device, Span place) = 0;
  // Puts another process's memory at `place`, for reading.
  virtual void map(c10::Device device, Span place, int descriptor) = 0;
  virtual void unmap(c10::Device device, Span place) = 0;

  // Lets streams use signals in shared host memory, and returns the address by which they know it.
  // A signal starts with a 32-bit counter.
  virtual int64_t signal_bytes() = 0;
  virtual std::byte* pin(c10::Device device, Span host) = 0;
  virtual void unpin(c10::Device device, Span host) = 0;

  // Enqueues a write of the counter, or a wait until it has come that far.
  virtual void post(c10::Device device, std::byte* signal, uint32_t count) = 0;
  virtual void await(c10::Device device, std::byte* signal, uint32_t count) = 0;
  // Enqueues copies that need no kernel, in any order. None may be empty.
  virtual void copy(c10::Device device, std::span<const Copy> copies) = 0;
};

// Null if `device` has none.
PeerDriver* find_peer_driver(c10::Device device);

}  // namespace lazyshard
