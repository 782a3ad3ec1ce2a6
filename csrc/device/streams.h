#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>
#include <c10/util/FunctionRef.h>
#include <c10/util/SmallVector.h>

#include <memory>

// Note [Stream lifetime]
// A gather is ordered after the stream that starts it, and whoever waits for it orders its own
// stream behind it. Any other stream that reads the buffer first waits for that one, and is
// remembered. Eviction makes the evicting stream wait for all of them, so the bytes can be reused
// at once; a buffer that goes back to the allocator is recorded on them too. On the CPU none of
// this does anything.

namespace lazyshard {

// The streams that have used one gathered buffer.
class StreamUses {
 public:
  // Call before each use. The first use is the one that filled the buffer.
  void note(c10::Device device) {
    if (!device.is_cpu()) {
      note_current_stream(device);
    }
  }

  // Call before `buffer` is overwritten or freed.
  void retire(const at::Tensor& buffer);

 private:
  void note_current_stream(c10::Device device);

  c10::SmallVector<c10::Stream, 2> streams_;
};

// A point in a device's current stream; null on the CPU.
using StreamPoint = std::shared_ptr<c10::Event>;
StreamPoint mark_stream(c10::Device device);

// Runs `compute` on a side stream once `point` is reached, and brings its result to the host.
// The training streams may be blocked behind a collective, so this never waits for them.
at::Tensor compute_to_host(c10::Device device, const StreamPoint& point,
                           c10::function_ref<at::Tensor()> compute);

}  // namespace lazyshard
