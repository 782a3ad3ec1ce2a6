#pragma once

#include <c10/util/FunctionRef.h>

#include <climits>
#include <thread>

#include "csrc/runtime/epoch.h"
#include "csrc/runtime/shard.h"

namespace lazyshard {

struct Runtime;

// One context's barriers, and the collective scopes that they open. See Note [Versions and fences].
// It is the writer's, and the context's lock guards it.
class Fences {
 public:
  static constexpr std::string_view kStep = "optimizer.step()";
  static constexpr std::string_view kEnd = "the end of the program";

  explicit Fences(Runtime& runtime) : runtime_(runtime) {}

  // Collective. Ends the epoch, and returns which of `flags` any rank set.
  std::vector<bool> fence(std::string_view topic, Phase next, std::vector<bool> flags = {});
  // Collective. A fence after which the program goes on as it was, inside a scope or not.
  void check_in(std::string_view topic) {
    fence(topic, in_scope() ? Phase::kScope : Phase::kForward);
  }
  // Collective over the row. Checks that every rank is at `op`, so that they may combine values.
  void agree(std::string_view op, uint64_t value);
  // Collective. Whether every rank is at `op` with the same `value`.
  bool is_alike(std::string_view op, uint64_t value);
  // This thread is about to start a collective of the program's own among `ranks` of the job.
  void before_collective(std::string_view op, c10::function_ref<std::vector<int>()> ranks);

  // Scopes nest, and belong to the thread that opened them. One that an exception ends has no
  // fence.
  //
  // In lockstep every rank runs the same ops. Otherwise each op on shards is offered first.
  void enter_scope(std::string_view topic);
  // Collective unless it is nested. It starts out of lockstep, or as the outer one is. Returns what
  // its fence does.
  std::vector<bool> enter_step(std::vector<bool> flags);
  void begin_lockstep() { lockstep_from_ = std::min(lockstep_from_, scope_depth_); }
  void leave_scope(bool completed);
  bool in_scope() const { return scope_thread_ == std::this_thread::get_id(); }
  bool in_lockstep() const { return in_scope() && scope_depth_ >= lockstep_from_; }
  // Whether the other ranks are likely to make this thread's next read too.
  bool reads_together() const;
  // The scope's thread is about to change the values that the last write has announced.
  void begin_overwriting() { overwriting_ = true; }
  // For a reader that has just taken the lock. It gives the lock up while it waits.
  void await_end_of_others_scope() {
    if (scope_depth_ > 0 && !in_scope()) {
      await_end_of_scope();
    }
  }

  // Collective. Runs `body` as a scope in the middle of a backward, whose plan then goes on. It
  // gets what the fence returns, and may write only what the backward has finished with.
  void pause(std::string_view topic, std::vector<bool> flags,
             c10::function_ref<void(const std::vector<bool>&)> body);

  // Old versions are kept for slower peers until the next fence. Every rank counts them alike, so
  // that all fence together when there are too many.
  void count_retired(int64_t bytes) { retired_bytes_ += bytes; }
  void count_read(const Shard& shard) {
    retired_bytes_ += in_lockstep() && !shard.is_private ? shard.chunk_bytes() : 0;
  }
  bool has_retired_too_much() const { return retired_bytes_ > kRetireBudget; }
  // A tensor of that size has been replaced. It fences if need be.
  void retire(int64_t bytes);

 private:
  static constexpr int64_t kRetireBudget = int64_t{16} << 20U;

  std::vector<bool> end_epoch(std::string_view topic, Phase next, std::vector<bool> flags);
  void barrier(std::string_view topic, c10::function_ref<void()> vote);
  void publish_homes();
  void digest_device_hashes();
  void drop_unused_models();
  std::vector<bool> open_scope(std::string_view topic, std::vector<bool> flags);
  void own_scope();
  void await_end_of_scope();

  Runtime& runtime_;
  std::atomic<std::thread::id> scope_thread_;
  clockid_t scope_clock_{};  // That thread's processor time.
  int scope_depth_ = 0;
  int lockstep_from_ = INT_MAX;  // The depth of the outermost scope that is in lockstep.
  std::atomic<bool> overwriting_ = false;
  int64_t shared_epoch_ = -1;  // In which the scope's thread was found to be waiting for readers.
  int64_t retired_bytes_ = 0;
};

}  // namespace lazyshard
