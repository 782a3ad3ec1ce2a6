#include "csrc/store/release_vote.h"

#include "csrc/control/agreement.h"
#include "csrc/util/hash.h"

namespace lazyshard {

ReleaseVote::ReleaseVote(Channel& channel, ShardStore& store) : channel_(channel), store_(store) {
  for (const Message::Type type : {Message::Type::kFreed, Message::Type::kRelease}) {
    channel.subscribe(type, [this](int /*source*/, const Message& message) { handle(message); });
  }
}

void ReleaseVote::cast() {
  const std::lock_guard lock(mutex_);
  voted_epoch_ = store_.epoch();
  freed_ = store_.freed();
  if (freed_.empty()) {
    return;
  }
  uint64_t hash = 0;
  for (const StoredShardPtr& shard : freed_) {
    hash = mix(hash, shard->id());
  }
  count(voted_epoch_, static_cast<int64_t>(hash));
}

void ReleaseVote::handle(const Message& message) {
  if (channel_.watchdog().failed()) {
    return;
  }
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
  store_.drop(std::exchange(freed_, {}));
}

}  // namespace lazyshard
