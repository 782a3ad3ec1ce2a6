#pragma once

#include <map>
#include <mutex>

#include "csrc/runtime/reduce/parameters.h"
#include "csrc/runtime/shard.h"

// Note [Private tensors]
// Under DDP each rank may write what it likes, or write alone. So a write goes to the shards only
// if every rank offers the same one; see WriteOffers. Otherwise the tensor becomes private: this
// rank keeps its own whole value, and reads and writes that. The shards stay as they were, so the
// other ranks go on reading the shared value, and ids and versions stay in step.
//
// Each fence compares the private values. Where all ranks hold the same, the tensor is shared
// again. Where they do not, it becomes private on every rank, so that they take the same paths
// after it.
//
// These writes are not offered, so that a stock step sends nothing for them:
//
//   in lockstep   In lazyshard.collective(), a load, or the step of one of torch's optimizers.
//   scaling       Clipping and unscaling of gradients that every rank has just been given.
//   first fills   Of a tensor that came from the meta device. Only that it is made is offered.
//   zero_grad     The gradient becomes private, and takes no memory until a fence shares it.
//
// A difference in the first three is an error. See Note [Fingerprints].

namespace lazyshard {

struct Runtime;

// One rank's private values in one context. Changing them needs the context's lock.
class PrivateValues {
 public:
  explicit PrivateValues(Runtime& runtime) : runtime_(runtime) {}

  // A value is flat, in memory order, and never changed in place. Undefined stands for zeros.
  void set(const ShardPtr& shard, at::Tensor value);
  // The program's own buffer becomes the value, and stays so. Writes do change that.
  void borrow(const ShardPtr& shard, at::Tensor buffer);
  bool is_borrowed(const Shard& shard) const;
  bool is_zeroed(const Shard& shard) const;
  // A new copy.
  at::Tensor read(const Shard& shard) const;
  // The shards hold the value from now on.
  void end(Shard& shard);
  // For a tensor that is gone. It needs no lock.
  void forget(Shard& shard);

  struct Entry {
    ShardPtr shard;
    at::Tensor value;
    StreamPoint written{};
    std::optional<uint64_t> print{};
    bool is_borrowed = false;
  };
  // What this rank brings to a fence. It outlasts a tensor that another thread drops meanwhile.
  struct Ballot {
    std::vector<Entry> entries;  // In id order.
    uint64_t digest = 0;

    const Entry* find(const StoredShard& shard) const;
  };
  Ballot ballot();
  // Collective, in a fence where some rank has any. `alike` says whether the digests were equal.
  // Returns whether any home may have changed.
  bool reconcile(const Ballot& mine, bool alike);

  // Optimizer state that a step has left whole.
  void note_whole_state(const at::Tensor& state, const Shard& parameter);
  // Of that and of the values, for one model.
  int64_t count_bytes(const Counters& model) const;

  // Whether the ranks have ever been found to differ. Any plain state may differ after that.
  bool has_diverged() const { return has_diverged_; }
  // Once for each model.
  void warn_of_step(const Shard& parameter);

 private:
  struct State {
    Parameters::Entry tensor;
    int64_t model;
  };

  std::optional<Entry> find(const Shard& shard) const;
  void put(Entry entry);
  std::vector<Entry> entries() const;
  uint64_t print_of(Entry entry);
  std::vector<ShardPtr> private_anywhere(const Ballot& mine);
  std::vector<uint64_t> prints_of_shards(const std::vector<ShardPtr>& shards);
  void share(const Entry& entry);

  Runtime& runtime_;
  mutable std::mutex mutex_;  // Held alone.
  std::map<int64_t, Entry> entries_;
  std::map<const void*, State> whole_state_;
  bool has_diverged_ = false;
};

}  // namespace lazyshard
