#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/SmallVector.h>

#include <memory>

// Note [Stream lifetime]
// A transfer runs on a side stream, after the stream that starts it. The host waits only until it
// is enqueued. Then the starting stream and the waiter's are ordered after its end, so it is as if
// the transfer had run there: its results may be used, and its memory freed. Only a transfer that
// touches host memory makes the host wait for its end.
//
// A gathered buffer remembers the streams that read it. They all wait for a gather into it, a
// stream that overwrites it first waits for them, and one that frees it records them with the
// allocator. A dense gradient is packed on the backward's own stream, and dropped at once: if it
// were recorded on another, a host that runs ahead would keep them all.
//
// On the CPU none of this does anything.

namespace lazyshard {

// A point in a device's current stream; null on the CPU.
using StreamPoint = std::shared_ptr<c10::Event>;
StreamPoint mark_stream(c10::Device device);
// Makes the current stream of its device wait for `point`, if there is one.
void wait_for(const StreamPoint& point);

// Nothing on the CPU.
std::optional<c10::Stream> current_stream(c10::Device device);

// Whether the current stream's work goes into a graph, to run whenever that is replayed.
bool is_capturing(c10::Device device);

// Keeps the allocator from reusing `tensor`'s memory until the current stream is done with it.
void record_current_stream(const at::Tensor& tensor);

// The streams that have used one buffer.
class StreamUses {
 public:
  // Call before each use. A stream that is new here waits for the first.
  void note(c10::Device device) {
    if (!device.is_cpu()) {
      note_current_stream(device);
    }
  }

  // Makes the current stream wait for the others, so that it may overwrite the buffer.
  void overtake(c10::Device device);
  // Makes the others wait for `point`.
  void hold_until(const StreamPoint& point) const;
  // Call before `buffer` goes back to the allocator.
  void record(const at::Tensor& buffer) const;

 private:
  void note_current_stream(c10::Device device);

  c10::SmallVector<c10::Stream, 2> streams_;
};

// Each job has a stream of its own, so that none queues behind another that waits for training.
enum class Side { kRow, kColumn, kPull, kRing, kUpload, kService, kSave };

// Makes a side stream current, from the moment `after` is reached.
class OnSideStream {
 public:
  OnSideStream(Side side, c10::Device device, const StreamPoint& after);

 private:
  c10::OptionalStreamGuard guard_;
};

// Memory that a side stream uses again and again. It grows to the largest size that is asked for.
class Scratch {
 public:
  Scratch(Side side, c10::Device device) : side_(side), device_(device) {}

  at::Tensor take(int64_t size);
  void release() { memory_.reset(); }

  // Another stream must wait for this before it writes there. Whoever uses the memory moves it on.
  StreamPoint free;

 private:
  const Side side_;
  const c10::Device device_;
  at::Tensor memory_;
};

}  // namespace lazyshard
