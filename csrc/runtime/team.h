#pragma once

#include <thread>

#include "csrc/runtime/casts.h"
#include "csrc/runtime/gatherer.h"
#include "csrc/runtime/local_edits.h"
#include "csrc/runtime/model.h"
#include "csrc/runtime/parameters.h"
#include "csrc/transport/transports.h"

namespace lazyshard {

// One rank's runtime for one process group or mesh: everything sharded over it shares its channels,
// its ids and its fences.
class Team final : public ShardOwner, public std::enable_shared_from_this<Team> {
 public:
  // Collective. With no group, a world of one.
  Team(const Groups& groups, c10::Device device);
  ~Team() override;

  static Team& of(const ShardedStorage& storage) { return static_cast<Team&>(storage.owner()); }

  // Among the ranks that split each tensor. See Note [Shards and replicas].
  int rank() const { return channel_.rank(); }
  int size() const { return channel_.size(); }
  Channel& channel() { return channel_; }
  int job_rank() const override { return channel_.job_rank(); }
  Mesh& mesh() { return mesh_; }
  Transports& transports() { return transports_; }
  Ledger& ledger() { return ledger_; }
  LocalEdits& local_edits() { return edits_; }
  Parameters& parameters() { return parameters_; }
  Parameters& replicas() { return replicas_; }
  std::vector<std::unique_ptr<Model>>& models() { return models_; }
  std::unique_lock<TeamLock> lock();

  // Reads. Any rank may make them alone.
  void pin(LazyStorage& storage, Shard& shard, c10::ScalarType dtype, bool writable);
  void unpin(LazyStorage& storage, Shard& shard);
  c10::intrusive_ptr<CastStorage> cast(ShardedStorage& source, c10::ScalarType dtype, bool follows);
  void make_plain(CastStorage& cast);
  // Lets the casts of `shard` keep their values through a write.
  void make_casts_plain(const Shard& shard);
  at::Tensor copy_of(Shard& shard);
  std::vector<double> norms(std::span<Shard* const> shards, double order);
  // Throws unless every owner has made the same writes to `shards`.
  void verify(std::span<Shard* const> shards);
  bool wants_gradient_norms() const { return wants_gradient_norms_; }

  // Writes. Every rank must make the same; `op` must be a lasting string.
  at::Tensor create(ShardPtr shard, c10::IntArrayRef sizes, c10::IntArrayRef strides,
                    std::string_view op, const Operands& operands = Operands(), size_t item = 0);
  void write(std::span<ShardedStorage* const> targets, std::string_view op,
             const Operands& operands, c10::function_ref<void()> body);
  // The scope's thread is about to change the values that the last write has announced.
  void begin_overwriting() { overwriting_ = true; }
  // A tensor of that size has been replaced, and is kept for slower peers until the next fence.
  void retire(int64_t bytes);
  // A write that stays open while other things happen. Only just after a fence.
  void begin_write_in_place(std::span<Shard* const> shards, std::string_view op);
  void end_write(std::span<Shard* const> shards);

  // Collective. Returns which of `flags` any rank set. See Note [Versions and fences].
  std::vector<bool> fence(std::string_view topic, Phase next, std::vector<bool> flags = {});
  // Collective. A fence after which the program goes on as it was, inside a scope or not.
  void check_in(std::string_view topic) {
    fence(topic, in_scope() ? Phase::kScope : Phase::kForward);
  }
  // Collective, inside a scope. Checks that every rank is at `op`, so that they may combine values.
  void agree(std::string_view op, size_t count);
  // Collective. Whether every rank is at `op` with the same `value`.
  bool is_alike(std::string_view op, uint64_t value);
  // This thread is about to start a collective of the program's own among `ranks` of the job.
  void before_collective(std::string_view op, c10::function_ref<std::vector<int>()> ranks);

  // Scopes nest, and belong to the thread that opened them. One left by an exception meets nobody.
  static constexpr std::string_view kStep = "optimizer.step()";
  void enter_scope(std::string_view topic);
  void leave_scope(bool completed);
  bool in_scope() const { return scope_thread_ == std::this_thread::get_id(); }

  // Collective. Runs `body` as a scope in the middle of a backward, whose plan then goes on. It
  // gets what the fence returns, and may write only what the backward has finished with.
  void pause(std::string_view topic, std::vector<bool> flags,
             c10::function_ref<void(const std::vector<bool>&)> body);

  // False once the ranks have agreed that nothing here is left.
  bool is_in_use() { return !ledger_.empty() || !replicas_.entries().empty(); }
  int64_t next_unit_id() { return unit_count_++; }

  // Serves the other ranks until they have all come here too, or, if this rank is `failing`, tells
  // them so. Then closes the channel. Prints an error that it meets, and returns false if that is
  // a broken rule which the program has not been told of.
  bool leave(bool failing);

  void release(Shard& shard) noexcept override;

 private:
  std::unique_lock<TeamLock> lock_to_read();
  void await_end_of_scope();
  bool is_forked() const;
  void check_process() const;
  void refuse_capture(c10::Device device, std::string_view doing, std::string_view what) const;
  void handle(int source, const Message& message);
  std::vector<bool> hold_fence(std::string_view topic, Phase next, std::vector<bool> flags);
  void compare_device_hashes();
  void hold_meeting(std::string_view topic, c10::function_ref<void()> meet);
  void shake_hands();
  void refresh_held(ShardedStorage& storage);
  void match_replicas(Shard& shard, std::string_view op);
  void drop_unused_models();

  TeamLock mutex_;
  Ledger ledger_;
  Mesh mesh_;
  Channel& channel_ = mesh_.within();
  Transports transports_{mesh_};
  UnplannedLane unplanned_{channel_, ledger_};
  PlannedLane planned_{channel_};
  ReleaseVote vote_{channel_, ledger_};
  Gatherer gatherer_{mutex_, channel_, planned_, unplanned_, vote_};
  LocalEdits edits_{channel_, ledger_};
  Casts casts_;
  Parameters parameters_;
  Parameters replicas_;  // Those that stay whole.
  std::vector<std::unique_ptr<Model>> models_;

  const int process_;
  std::atomic<c10::Device> device_{at::kCPU};  // The last accelerator that got a shard, if any.
  std::atomic<std::thread::id> scope_thread_;
  clockid_t scope_clock_{};  // That thread's processor time.
  int scope_depth_ = 0;
  bool paused_ = false;
  std::atomic<bool> overwriting_ = false;
  int64_t shared_epoch_ = -1;  // In which the scope's thread was found to be waiting for readers.
  std::vector<c10::intrusive_ptr<ShardedStorage>> written_while_held_;
  int64_t retired_bytes_ = 0;  // Counted alike on every rank, so that all fence together.
  int64_t unit_count_ = 0;
  bool wants_gradient_norms_ = false;
};

}  // namespace lazyshard
