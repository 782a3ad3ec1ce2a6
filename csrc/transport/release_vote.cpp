#include "csrc/transport/release_vote.h"

#include "csrc/tensor/hash.h"
#include "csrc/transport/agreement.h"

namespace lazyshard {

void ReleaseVote::cast() {
  const std::lock_guard lock(mutex_);
  voted_epoch_ = ledger_.epoch();
  freed_ = ledger_.freed();
  if (freed_.empty()) {
    return;
  }
  uint64_t hash = 0;
  for (const ShardPtr& shard : freed_) {
    hash = mix(hash, shard->id);
  }
  count(voted_epoch_, static_cast<int64_t>(hash));
}

void ReleaseVote::handle(const Message& message) {
  const std::lock_guard lock(mutex_);
  if (message.type == Message::Type::kFreed) {
    count(message.epoch, message.number);
  } else {
    release(message.epoch);
  }
}

void ReleaseVote::count(int64_t epoch, int64_t hash) {
  if (epoch < counted_epoch_) {
    return;
  }
  if (std::exchange(counted_epoch_, epoch) != epoch) {
    votes_.clear();
  }
  votes_.push_back(hash);
  const auto voters = std::ssize(tree_children(channel_.rank(), channel_.size())) + 1;
  if (std::ranges::count(votes_, hash) < voters) {
    return;
  }
  if (channel_.rank() == 0) {
    release(epoch);
  } else {
    channel_.post(tree_parent(channel_.rank()), {Message::Type::kFreed, epoch, hash});
  }
}

void ReleaseVote::release(int64_t epoch) {
  if (epoch != voted_epoch_) {
    return;
  }
  for (const int child : tree_children(channel_.rank(), channel_.size())) {
    channel_.post(child, {Message::Type::kRelease, epoch});
  }
  ledger_.drop(std::exchange(freed_, {}));
}

}  // namespace lazyshard
