#pragma once

#include <thread>

#include "csrc/runtime/casts.h"
#include "csrc/runtime/gatherer.h"
#include "csrc/runtime/model.h"
#include "csrc/runtime/parameters.h"
#include "csrc/transport/paired_collectives.h"

namespace lazyshard {

enum class Transport {
  kAuto,
  kC10d,
  kShm,
  kBackend,  // What accelerators use. On the CPU only tests ask for it.
};

// One rank's runtime for one process group: everything sharded over that group shares its channel,
// its ids and its fences.
class Team final : public ShardOwner, public std::enable_shared_from_this<Team> {
 public:
  // Collective. `group` is null for a world of one.
  Team(const GroupPtr& group, c10::Device device);
  ~Team() override;

  static Team& of(const ShardedStorage& storage) { return static_cast<Team&>(storage.owner()); }

  int rank() const { return channel_.rank(); }
  int size() const { return channel_.size(); }
  Channel& channel() { return channel_; }
  Ledger& ledger() { return ledger_; }
  Parameters& parameters() { return parameters_; }
  Parameters& replicas() { return replicas_; }
  std::vector<std::unique_ptr<Model>>& models() { return models_; }
  std::unique_lock<std::recursive_mutex> lock();

  // Reads. Any rank may make them alone.
  void pin(ShardedStorage& storage, bool writable = false);
  void pin(CastStorage& cast);
  void unpin(LazyStorage& storage, Shard& shard);
  c10::intrusive_ptr<CastStorage> cast(ShardedStorage& source, c10::ScalarType dtype);
  void make_plain(CastStorage& cast);
  at::Tensor copy_of(Shard& shard);
  std::vector<double> norms(std::span<Shard* const> shards, double order);
  bool wants_gradient_norms() const { return wants_gradient_norms_; }

  // Writes. Every rank must make the same; `op` must be a lasting string.
  at::Tensor create(ShardPtr shard, c10::IntArrayRef sizes, c10::IntArrayRef strides,
                    std::string_view op);
  void write(std::span<ShardedStorage* const> targets, std::string_view op,
             c10::function_ref<void()> body);
  // A write that stays open while other things happen. Only just after a fence.
  void begin_write_in_place(std::span<Shard* const> shards, std::string_view op);
  void end_write(std::span<Shard* const> shards);

  // Collective. Returns which of `flags` any rank set. See Note [Versions and fences].
  std::vector<bool> fence(std::string_view topic, Phase next, std::vector<bool> flags = {});
  // Collective, inside a scope. Checks that every rank is at `op`, so that they may combine values.
  void agree(std::string_view op, size_t count);

  // Scopes nest, and belong to the thread that opened them. One left by an exception meets nobody.
  void enter_scope(std::string_view topic);
  void leave_scope(bool completed);
  bool in_scope() const { return scope_thread_ == std::this_thread::get_id(); }

  // Collective. The bulk transfers for tensors on `device`.
  Collectives& collectives(c10::Device device, Transport transport = Transport::kC10d);
  // Collective. Null if the ranks cannot share memory, with the reason in `obstacle`.
  Collectives* shared_collectives(std::string& obstacle);

  // False once the ranks have agreed that nothing here is left.
  bool is_in_use() { return !ledger_.empty() || !replicas_.entries().empty(); }
  int64_t next_unit_id() { return unit_count_++; }

  // Serves the other ranks until they have all come here too, or, if this rank is `failing`, tells
  // them so. Then closes the channel.
  void leave(bool failing);

  void release(Shard& shard) noexcept override;

 private:
  void handle(int source, const Message& message);
  void drop_unused_models();

  c10::weak_intrusive_ptr<c10d::ProcessGroup> group_;
  StorePtr store_;
  Channel channel_;
  Ledger ledger_;
  PairedCollectives paired_{channel_};
  std::unique_ptr<Collectives> shared_;
  std::unordered_map<c10::DeviceType, std::unique_ptr<Collectives>> backends_;
  UnplannedLane unplanned_{channel_, ledger_};
  PlannedLane planned_{channel_};
  ReleaseVote vote_{channel_, ledger_};
  Gatherer gatherer_{channel_, planned_, unplanned_, vote_};
  Casts casts_;
  Parameters parameters_;
  Parameters replicas_;  // Those that stay whole.
  std::vector<std::unique_ptr<Model>> models_;

  const int process_;
  std::recursive_mutex mutex_;
  std::atomic<std::thread::id> scope_thread_;
  int scope_depth_ = 0;
  int64_t retired_bytes_ = 0;  // Counted alike on every rank, so that all fence together.
  int64_t unit_count_ = 0;
  bool wants_gradient_norms_ = false;
};

}  // namespace lazyshard
