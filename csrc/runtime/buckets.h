#pragma once

#include <deque>

#include "csrc/transport/channel.h"
#include "csrc/transport/collectives.h"

namespace lazyshard {

// One parameter's gradient on its way from dense and local to sharded and averaged.
struct Gradient {
  const Shard* parameter = nullptr;
  Collectives* collectives = nullptr;
  at::Tensor dense;      // What has arrived and is not yet being reduced, flat.
  at::Tensor out;        // This rank's shard.
  bool awaited = false;  // This rank expects it, and it has not arrived.
  bool started = false;  // Part of it is being reduced, so anything more is late.
  bool accumulate = false;
};

// Reduces gradients in a fixed order, a bucket at a time, as they arrive. A large gradient spans
// several buckets, which bounds the scratch memory. Every rank must list the same gradients.
class Buckets {
 public:
  Buckets(Channel& channel, std::span<Gradient* const> gradients);

  // Starts the buckets that are ready. It gives a slow peer only so long, since that peer may be
  // waiting for this rank elsewhere, as in a SyncBatchNorm.
  void start_ready();

  // Starts the rest, with zeros for what never came, and waits for all.
  void finish();

 private:
  struct Range {
    Gradient* gradient;
    int64_t begin;
    int64_t length;
  };

  void start_next();

  Channel& channel_;
  std::vector<std::vector<Range>> buckets_;
  size_t next_ = 0;
  std::deque<TransferPtr> in_flight_;
  int waited_ticks_ = 0;
};

}  // namespace lazyshard
