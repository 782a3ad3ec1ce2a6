#pragma once

#include "csrc/control/channel.h"
#include "csrc/runtime/shard.h"
#include "csrc/store/shard_store.h"

// Note [Edits through local_shard]
// local_shard hands out a plain alias, and a write through it may go by `.data`, NumPy or a raw
// pointer, past every counter. So its memory is hashed when it is handed out, and again before each
// use of its tensor, each fence and each collective of the program's own. After a change every rank
// forgets what it has cached. The others hear of it at the fence, or before that collective starts.
//
// A peer's device may copy from a home long after its host has passed a barrier. So there the alias
// is of a copy, which the store lends.

namespace lazyshard {

// The aliases that this rank has handed out. The context's lock guards it.
class LocalEdits {
 public:
  LocalEdits(Channel& channel, ShardStore& store);

  // `alias` has a storage of its own, over the present data of `shard`. `loan` lasts as long.
  void watch(const ShardPtr& shard, const at::Tensor& alias, std::shared_ptr<void> loan);

  // Looks for edits to `shard`, or to any if that is null, and acts on those that peers announced.
  // Fails the job on an edit through an alias that a write has left behind.
  void look(const Shard* shard) {
    if (busy_ || heard_) {
      look_closely(shard);
    }
  }
  bool has_alias(const Shard& shard) const;
  // Needs no lock. False if there is nothing to look at or to announce.
  bool is_busy() const { return busy_; }

  // Whether there are edits that the peers do not know of. From now on they count as known.
  bool take_news();
  // Tells the peers of any, and waits until they have heard.
  void announce();

 private:
  struct Alias {
    ShardPtr shard;
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    at::Tensor data;
    uint64_t hash;
    c10::VariableVersion writes;  // One may leave the bytes as they were, and still be lost.
    std::shared_ptr<void> loan;
    uint32_t writes_seen = 0;
  };

  void look_closely(const Shard* shard);
  void hear(int source);

  Channel& channel_;
  ShardStore& store_;
  std::vector<Alias> aliases_;
  bool news_ = false;
  std::atomic<bool> busy_ = false;
  std::atomic<bool> heard_ = false;
};

}  // namespace lazyshard
