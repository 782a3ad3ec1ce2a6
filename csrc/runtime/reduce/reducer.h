#pragma once

#include <deque>
#include <unordered_map>

#include "csrc/runtime/reduce/row_sum.h"
#include "csrc/runtime/shard.h"
#include "csrc/transport/transport.h"

namespace lazyshard {

class Reducer;
class ReplicaAverager;
struct Runtime;

// One parameter's gradient on its way from dense and local to sharded and averaged.
struct Gradient {
  const Shard* parameter = nullptr;
  Transport* transport = nullptr;
  c10::ScalarType dtype{};  // That of `out`.
  at::Tensor dense;      // What has arrived and is not yet being reduced, flat and in shard order.
  at::Tensor out;        // This rank's shard.
  Shard* sum = nullptr;  // Whose data that is, if it holds an earlier gradient.
  bool awaited = false;  // This rank expects it, and it has not arrived.
  bool started = false;  // Part of it is being reduced, so anything more is late.
  bool accumulate = false;
  bool adds_to_earlier = false;  // `out` holds an earlier backward's gradient.
  // Runs once it and all before it are averaged or, if in rows, have arrived. Not if it is last.
  std::function<void(Reducer&)> then;

  bool in_rows = false;  // See Note [Row gradients].
  int64_t row_width = 0;
  std::vector<RowSum> rows;  // What has arrived that way.

  // Mixed precision's choice, or else its own dtype.
  c10::ScalarType sent_as() const {
    return parameter->grad.reduce_dtype != parameter->dtype ? parameter->grad.reduce_dtype : dtype;
  }
};

// Reduces gradients in a fixed order, a bucket at a time, as they arrive. Every rank must list the
// same gradients.
class Reducer {
 public:
  Reducer(Runtime& runtime, std::span<Gradient* const> all);

  // Starts the buckets that are ready. It gives a slow peer only so long, since that peer may be
  // waiting for this rank elsewhere, as in a SyncBatchNorm.
  void start_ready();

  // Gives it an `out` if it has none. A lack of memory can be survived only before start_rest().
  void allocate_out(Gradient& gradient) const;

  // Starts the rest, with zeros for what never came. A fence may follow: whatever is left in flight
  // needs no more of this rank until finish().
  void start_rest();
  // The same, and waits for all buckets.
  void finish();

  // Collective, with no bucket in flight. Averages the gradient if it is in rows.
  void average_rows(Gradient& gradient);

  // This rank's backward failed. It still joins each reduction, with zeros, so that its peers do
  // not hang.
  void give_up() { given_up_ = true; }

 private:
  struct Range {
    Gradient* gradient;
    int64_t begin;
    int64_t length;
  };
  struct PendingBucket {
    TransferPtr transfer;
    const std::vector<Range>* bucket;
  };
  enum class Patience { kLimited, kUnlimited };

  std::vector<std::vector<Range>> plan(std::span<Gradient* const> gradients) const;
  void note_ready();
  bool wait(size_t reducing, size_t averaging, Patience patience);
  bool wait_for(const PendingBucket& pending, Patience patience);
  bool start_next(Patience patience);
  TransferPtr reduce(const std::vector<Range>& bucket);
  TransferPtr average_among_replicas(const std::vector<Range>& bucket);

  Runtime& runtime_;
  Channel& channel_;
  std::vector<std::vector<Range>> buckets_;
  size_t next_ = 0;                      // How many have been started,
  size_t ready_ = 0;                     // how many have all their gradients,
  size_t arrived_ = 0;                   // and how many ranges of the one after those have.
  std::deque<PendingBucket> reducing_;   // Along this rank's row,
  std::deque<PendingBucket> averaging_;  // then down its column.
  std::unordered_map<c10::Device, ReplicaAverager*> averagers_;
  std::function<void(Reducer&)> due_;
  int waited_ticks_ = 0;
  bool given_up_ = false;
};

}  // namespace lazyshard
