#pragma once

#include <mutex>

#include "csrc/device/streams.h"

// Note [Leases]
// A save reads each shard when its turn comes, which may be many steps after the call. So it takes
// a lease on the present values, which copies nothing. Whatever is about to change a shard's memory
// first copies its leases out, to the host. The save pays only for what it has yet to write.

namespace lazyshard {

// One shard's values at one moment. Safe to use from any thread.
class Lease {
 public:
  Lease(at::Tensor data, StreamPoint written)
      : data_(std::move(data)), written_(std::move(written)) {}

  // From now on it does not depend on the shard's memory.
  void copy_out();
  // The values, flat, in host memory of their own. It gives them once.
  at::Tensor take();

 private:
  std::mutex mutex_;
  at::Tensor data_;
  StreamPoint written_;
  bool is_copy_ = false;
};

}  // namespace lazyshard
