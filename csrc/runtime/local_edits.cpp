#include "csrc/runtime/local_edits.h"

#include "csrc/control/exchange.h"
#include "csrc/device/no_dispatch_guard.h"
#include "csrc/tensor/fingerprint.h"

namespace lazyshard {

LocalEdits::LocalEdits(Channel& channel, ShardStore& store) : channel_(channel), store_(store) {
  channel.subscribe(Message::Type::kEdited, [this](int source, const Message&) { hear(source); });
}

void LocalEdits::watch(const ShardPtr& shard, const at::Tensor& alias, std::shared_ptr<void> loan) {
  look(shard.get());
  ShardStore::copy_leases_out(*shard);
  aliases_.push_back({shard, alias.storage().getWeakStorageImpl(), shard->data(),
                      fingerprint(shard->data()), alias.unsafeGetTensorImpl()->version_counter(),
                      std::move(loan)});
  busy_ = true;
}

bool LocalEdits::has_alias(const Shard& shard) const {
  return std::ranges::any_of(aliases_, [&](const Alias& alias) {
    return alias.shard.get() == &shard && !alias.storage.expired();
  });
}

void LocalEdits::look_closely(const Shard* shard) {
  const NoDispatchGuard hidden;
  bool edited = false;
  std::string lost;
  std::erase_if(aliases_, [&](Alias& alias) {
    const bool dropped = alias.storage.expired();
    if (alias.shard->is_freed()) {
      return true;
    }
    if (alias.shard->is_being_written() ||
        !(dropped || shard == nullptr || shard == alias.shard.get())) {
      return false;
    }
    const std::pair now(fingerprint(alias.data), alias.writes.current_version());
    if (now != std::pair(alias.hash, alias.writes_seen)) {
      std::tie(alias.hash, alias.writes_seen) = now;
      if (span_of(alias.data).data == span_of(alias.shard->data()).data &&
          !alias.shard->is_private) {
        edited = true;
      } else {
        lost = alias.shard->name;
      }
    }
    return dropped;
  });
  if (heard_.exchange(false) || edited) {
    store_.invalidate_caches();
  }
  news_ = news_ || edited;
  busy_ = news_ || !aliases_.empty();
  if (!lost.empty()) {
    channel_.watchdog().fail(
        c10::str("rank ", channel_.global_rank(), " edited ", lost,
                 " through a local_shard from before the last write to it, which that "
                 "write had left behind. Call local_shard again after each write."),
        Fault::kWrongValue);
  }
}

bool LocalEdits::take_news() {
  look(nullptr);
  busy_ = !aliases_.empty();
  return std::exchange(news_, false);
}

void LocalEdits::announce() {
  if (!take_news()) {
    return;
  }
  const NoDispatchGuard hidden;
  Exchange receipts(channel_);
  for (const int peer : channel_.peers()) {
    receipts.receive(peer, tags::kReceipt, {receipts.scratch(1), 1});
    channel_.post(peer, {Message::Type::kEdited});
  }
  channel_.await(receipts, "for the others to hear of an edit through local_shard");
}

// On the service thread.
void LocalEdits::hear(int source) {
  if (channel_.watchdog().failed()) {
    return;
  }
  heard_ = true;
  Exchange receipt(channel_);
  std::byte* yes = receipt.scratch(1);
  *yes = std::byte{1};
  receipt.send(source, tags::kReceipt, {yes, 1});
}

}  // namespace lazyshard
