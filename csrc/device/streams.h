#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/FunctionRef.h>
#include <c10/util/SmallVector.h>

#include <memory>

// Note [Stream lifetime]
// A transfer is ordered after the stream that starts it, and counts as complete only once the host
// has seen it end. What it filled is then safe on any stream, and its scratch memory is free.
//
// Buffers change streams in two other ways. A gathered buffer remembers the streams that read it:
// a stream that overwrites it first waits for them, and one that frees it records them with the
// allocator. A dense gradient is recorded on the side stream that packs it, and dropped at once.
// On the CPU none of this does anything.

namespace lazyshard {

// A point in a device's current stream; null on the CPU.
using StreamPoint = std::shared_ptr<c10::Event>;
StreamPoint mark_stream(c10::Device device);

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
  // Call before `buffer` goes back to the allocator.
  void record(const at::Tensor& buffer) const;

 private:
  void note_current_stream(c10::Device device);

  c10::SmallVector<c10::Stream, 2> streams_;
};

// Each job has a stream of its own, so that none queues behind another that waits for training.
enum class Side { kGather, kUpload, kPack, kUnpack, kService, kWait };

// Makes a side stream current, from the moment `after` is reached.
class OnSideStream {
 public:
  OnSideStream(Side side, c10::Device device, const StreamPoint& after);

 private:
  c10::OptionalStreamGuard guard_;
};

// Runs `compute` on a side stream once `point` is reached, and brings its result to pinned host
// memory. The training streams may be blocked behind a collective, so this never waits for them.
at::Tensor compute_to_host(c10::Device device, const StreamPoint& point,
                           c10::function_ref<at::Tensor()> compute);

}  // namespace lazyshard
