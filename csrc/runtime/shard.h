#pragma once

#include "csrc/runtime/counters.h"
#include "csrc/runtime/gather/row_use.h"
#include "csrc/store/stored_shard.h"

namespace lazyshard {

struct Unit;

// How it is read. The context's lock guards this.
struct GatherState {
  Unit* unit = nullptr;       // What it is gathered with, if anything.
  size_t index = 0;           // Among that unit's members.
  bool used = false;          // An op has read it since the last backward,
  int64_t first_use = 0;      // and when the first did.
  bool read_in_full = false;  // An op has read it, and not a cast of it, since the last backward.
  c10::ScalarType wanted_as;  // The dtype that serves its readers.
  std::optional<c10::ScalarType> param_dtype;  // What mixed precision gives its forward.
  RowUse rows{};
};

// How it came by its values; see initialization.h. Any reader may look at the flags.
struct InitState {
  std::atomic<bool> uninitialized = false;
  at::Tensor written;  // Marks, while it is partly initialized. The context's lock guards them.
  std::atomic<bool> starting = false;   // It came from the meta device, and training has not begun.
  std::atomic<bool> has_run = false;    // A forward has begun since.
  std::atomic<bool> overruled = false;  // Meanwhile it got the first rank's values for its own.
  std::atomic<bool> follows_origin = false;  // Each read checks it. See origins.h.

  std::atomic<int64_t> writes = 0;  // By the program, shared or private.

  void note_write() {
    follows_origin = false;
    ++writes;
  }
  void end_start() { starting = starting && uninitialized; }
};

// What a backward remembers of a parameter. Only the writer's thread and the backward use this.
struct GradState {
  c10::ScalarType reduce_dtype;  // In which its gradient travels.
  bool unsynced = false;  // A backward under no_sync has left it a gradient of this rank alone.
  std::optional<bool> comes_late;  // Whether its gradient has ever come in several parts.
  bool tied = false;               // Several parameters are views of it.
  const void* restored = nullptr;  // The plain `.grad` that was last given the average.
  bool was_reached = false;        // By the last collective backward, on any rank.
  int64_t stepped_at = 0;          // Its model's count of averages at its last step.
  bool is_aliased = false;         // Its `.grad` is plain, and another tensor shows that memory.
};

// Of a tensor that is a `.grad`. Any reader may look.
struct AverageState {
  std::atomic<bool> is_gradient = false;
  // Every rank has it as its `.grad`, and goes on to the same clipping and the same step.
  std::atomic<bool> is_common = false;
  // A backward is adding to its shards in place. Each keeps its old values until every rank has
  // sent its part, so that backward may read it until this rank does.
  enum class Sum : uint8_t { kNone, kOpen, kClosed };
  std::atomic<Sum> sum = Sum::kNone;
};

// How many indices `embedding_bag` has looked up in it at once. Only a guide, so threads may race.
class BagSizes {
 public:
  void note(int64_t count) {
    largest_ = is_old_.exchange(false) ? count : std::max(largest_.load(), count);
  }
  // Among the last forwards. Those that follow this call start anew.
  int64_t largest() {
    is_old_ = true;
    return largest_;
  }

 private:
  std::atomic<int64_t> largest_ = 0;
  std::atomic<bool> is_old_ = false;
};

// A stored shard, with what the runtime keeps about it. See Note [Threads and locks].
struct Shard final : StoredShard {
  Shard(std::string name, ChunkLayout layout, at::Tensor data, c10::Device device,
        std::shared_ptr<Counters> counters)
      : StoredShard(std::move(name), std::move(layout), std::move(data), device),
        counters(std::move(counters)) {}

  std::shared_ptr<Counters> counters;  // Its model's. Only shard() changes which.
  GatherState gather{.wanted_as = dtype};
  InitState init;
  GradState grad{.reduce_dtype = dtype};
  AverageState average;
  BagSizes bags;
  std::atomic<bool> is_private = false;  // Only PrivateValues changes it.
};

using ShardPtr = std::shared_ptr<Shard>;

}  // namespace lazyshard
