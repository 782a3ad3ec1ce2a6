#pragma once

#include "csrc/control/channel.h"
#include "csrc/store/shard_store.h"

namespace lazyshard {

// Lets freed shards go before the next fence, without anyone waiting. Gradients that zero_grad
// dropped would otherwise sit beside the whole forward's activations.
//
// Each rank may vote once an epoch, with a hash of what it has freed. Equal votes climb the tree,
// and if they reach the root, a release descends. Otherwise nothing happens until the fence.
class ReleaseVote {
 public:
  ReleaseVote(Channel& channel, ShardStore& store);

  void cast();

 private:
  void handle(const Message& message);
  void count(int64_t epoch, int64_t hash);
  void release(int64_t epoch);

  Channel& channel_;
  ShardStore& store_;
  std::mutex mutex_;
  int64_t voted_epoch_ = -1;
  std::vector<StoredShardPtr> freed_;
  int64_t counted_epoch_ = -1;
  std::vector<int64_t> votes_;  // This rank's and its children's.
};

}  // namespace lazyshard
