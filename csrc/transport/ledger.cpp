#include "csrc/transport/ledger.h"

#include <algorithm>

#include "csrc/tensor/hash.h"

namespace lazyshard {
namespace {

constexpr size_t kJournalLimit = 1 << 16;

bool is_away(const Shard& shard) {
  return shard.home.defined() && !shard.now.data.is_same(shard.home);
}

void go_home(Shard& shard) {
  shard.home.copy_(shard.now.data);
  shard.now.data = shard.home;
  shard.now.written = mark_stream(shard.now.data.device());
}

}  // namespace

void Ledger::record(const Shard& shard, std::string_view op, uint64_t op_hash) {
  digest_ = mix(mix(digest_, shard.id), mix(shard.now.stamp.history, op_hash));
  ++writes_;
  if (journal_.size() < kJournalLimit) {
    journal_.push_back({op, &shard});
  }
}

void Ledger::add(const ShardPtr& shard, std::string_view op) {
  const std::lock_guard lock(mutex_);
  shard->id = next_id_++;
  shard->now.stamp.history = mix(shard->layout.numel(), static_cast<uint64_t>(shard->dtype));
  shard->now.written = mark_stream(shard->now.data.device());
  shard->settled_version = -1;
  shards_.push_back(shard);
  record(*shard, op, hash_text(op));
}

void Ledger::begin_write(std::span<Shard* const> shards, std::string_view op, bool in_place) {
  const uint64_t op_hash = hash_text(op);
  const std::lock_guard lock(mutex_);
  for (Shard* shard : shards) {
    if (shard->writing) {  // Listed twice.
      continue;
    }
    if (!in_place || shard->read) {
      at::Tensor copy = shard->now.data.clone();
      shard->retired.push_back(shard->now);
      shard->now.data = std::move(copy);
      shard->read = false;
    }
    shard->writing = true;
    shard->norm.reset();
    shard->now.stamp = {shard->now.stamp.version + 1, mix(shard->now.stamp.history, op_hash)};
    record(*shard, op, op_hash);
  }
}

void Ledger::end_write(std::span<Shard* const> shards) {
  const std::lock_guard lock(mutex_);
  const Shard* previous = nullptr;
  for (Shard* shard : shards) {
    const bool shared =
        previous != nullptr && previous->now.data.device() == shard->now.data.device();
    shard->now.written = shared ? previous->now.written : mark_stream(shard->now.data.device());
    shard->writing = false;
    previous = shard;
  }
}

void Ledger::mark_read(Shard& shard) {
  const std::lock_guard lock(mutex_);
  shard.read = true;
}

void Ledger::release(Shard& shard) {
  const std::lock_guard lock(mutex_);
  shard.freed = true;
  if (shard.temporary && !shard.read) {
    shard.now.data.reset();
  }
}

void Ledger::move_home(Shard& shard, at::Tensor home) {
  const std::lock_guard lock(mutex_);
  shard.home = std::move(home);
  if (is_away(shard)) {
    go_home(shard);
  }
}

Ledger::Lookup Ledger::find(int64_t epoch, const Wanted& wanted) {
  using State = Lookup::State;
  const std::lock_guard lock(mutex_);
  if (epoch > epoch_ || wanted.id >= next_id_) {
    return {State::kLater, {}, "a new sharded tensor"};
  }
  const auto place = std::ranges::lower_bound(shards_, wanted.id, {}, &Shard::id);
  if (place == shards_.end() || (*place)->id != wanted.id) {
    return {State::kGone, {}, "a sharded tensor"};
  }
  Shard& shard = **place;
  const int64_t version = shard.now.stamp.version;
  if (wanted.stamp.version > version || (wanted.stamp.version == version && shard.writing)) {
    return {wanted.stamp.version > version ? State::kLater : State::kBeingWritten, {}, shard.name};
  }
  const auto old = std::ranges::find(shard.retired, wanted.stamp.version,
                                     [](const Content& content) { return content.stamp.version; });
  const Content& content = old != shard.retired.end() ? *old : shard.now;
  if (content.stamp.version != wanted.stamp.version || !content.data.defined()) {
    return {State::kGone, {}, shard.name};
  }
  if (content.stamp != wanted.stamp) {
    return {State::kDiffers, {}, shard.name};
  }
  shard.read = shard.read || &content == &shard.now;
  return {State::kReady, content};
}

Ledger::Account Ledger::open_fence() {
  const std::lock_guard lock(mutex_);
  at_fence_ = true;
  Account account{{}, digest_, false};
  account.held.reserve(shards_.size());
  for (const ShardPtr& shard : shards_) {
    account.held.push_back(!shard->freed);
    account.away_from_home = account.away_from_home || is_away(*shard);
  }
  return account;
}

void Ledger::settle(const std::vector<bool>& held_anywhere, bool pausing) {
  const std::lock_guard lock(mutex_);
  journal_.clear();
  digest_ = 0;
  size_t kept = 0;
  for (size_t index = 0; index < shards_.size(); ++index) {
    Shard& shard = *shards_[index];
    shard.retired.clear();
    shard.read = shard.temporary = false;
    if (!held_anywhere[index] && !(pausing && shard.unit != nullptr)) {
      shard.now.data.reset();
      shard.home.reset();
      shard.unit = nullptr;
      continue;
    }
    if (!pausing && is_away(shard)) {
      go_home(shard);
    }
    if (!pausing) {
      shard.settled_version = shard.writing ? -1 : shard.now.stamp.version;
    }
    std::swap(shards_[kept++], shards_[index]);
  }
  shards_.resize(kept);
}

void Ledger::start_epoch() {
  const std::lock_guard lock(mutex_);
  at_fence_ = false;
  ++epoch_;
}

bool Ledger::empty() {
  const std::lock_guard lock(mutex_);
  return shards_.empty();
}

std::vector<std::string> Ledger::journal() {
  const std::lock_guard lock(mutex_);
  std::vector<std::string> lines;
  lines.reserve(journal_.size());
  for (const Entry& entry : journal_) {
    lines.push_back(c10::str(entry.op, " on ", entry.shard->name, " (", entry.shard->layout.numel(),
                             " elements)"));
  }
  return lines;
}

std::vector<ShardPtr> Ledger::freed() {
  const std::lock_guard lock(mutex_);
  std::vector<ShardPtr> found;
  std::ranges::copy_if(shards_, std::back_inserter(found), [](const ShardPtr& shard) {
    return shard->freed && shard->now.data.defined() && !shard->home.defined();
  });
  return found;
}

void Ledger::drop(std::span<const ShardPtr> shards) {
  std::vector<at::Tensor> dropped;  // Freed once the lock is released.
  const std::lock_guard lock(mutex_);
  for (const ShardPtr& shard : shards) {
    dropped.push_back(std::move(shard->now.data));
  }
}

}  // namespace lazyshard
