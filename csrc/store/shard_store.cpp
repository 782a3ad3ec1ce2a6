#include "csrc/store/shard_store.h"

#include <algorithm>
#include <unordered_set>

#include "csrc/util/hash.h"

namespace lazyshard {
namespace {

constexpr size_t kJournalLimit = 1 << 16;

}  // namespace

void ShardStore::return_home(StoredShard& shard) {
  if (shard.has_home() && !shard.is_home_current()) {
    shard.home_.copy_(shard.now_.data);
    shard.home_generation_ = shard.generation_;
    if (!shard.loan_.expired()) {
      return;
    }
    shard.now_.data = shard.home_;
    shard.now_.written = mark_stream(shard.now_.data.device());
  }
}

void ShardStore::record(const StoredShard& shard, std::string_view op, uint64_t op_hash,
                        uint64_t operands, bool replaces) {
  digest_ = mix(mix(digest_, shard.id_), op_hash);
  if (journal_.size() < kJournalLimit) {
    journal_.push_back({op, &shard, operands, replaces});
  }
}

void ShardStore::set_history(StoredShard& shard, uint64_t history) {
  histories_ +=
      mix(shard.id_, history) - mix(shard.id_, std::exchange(shard.now_.version.history, history));
}

std::vector<StoredShardPtr>::iterator ShardStore::place_of(int64_t id) {
  return std::ranges::lower_bound(shards_, id, {}, &StoredShard::id);
}

ShardStore::DeviceHash ShardStore::copy_to_host(std::string_view op,
                                                const OperandHashes& operands) {
  const at::Tensor bytes = operands.on_device();
  if (!bytes.defined()) {
    return {};
  }
  at::Tensor host = allocate_pinned(bytes.numel()).copy_(bytes, /*non_blocking=*/true);
  return {op, nullptr, std::move(host), mark_stream(bytes.device())};
}

void ShardStore::add_device_hash(DeviceHash hash, const StoredShard& shard) {
  if (hash.bytes.defined()) {
    hash.shard = *place_of(shard.id_);
    device_hashes_.push_back(std::move(hash));
  }
}

// Returns with `lock` held, and a copy of each shard whose present data a peer may still want.
std::vector<at::Tensor> ShardStore::copy_before_write(StoredShards shards, bool in_place,
                                                      std::unique_lock<std::mutex>& lock) {
  std::vector<at::Tensor> copies;
  // While the lock is released a peer may read a shard that has been passed over, so it looks
  // again.
  for (bool copied = true; std::exchange(copied, false);) {
    for (size_t item = 0; item < shards.size(); ++item) {
      const StoredShard& shard = *shards[item];
      const bool has_copy = !copies.empty() && copies[item].defined();
      if (!shard.writing_ && !has_copy && (!in_place || shard.read_)) {
        lock.unlock();
        copies.resize(shards.size());
        copies[item] = shard.now_.data.clone();
        copied = true;
        lock.lock();
      }
    }
  }
  return copies;
}

void ShardStore::add(const StoredShardPtr& shard, bool temporary, std::string_view op,
                     const OperandHashes& operands, size_t item) {
  const uint64_t op_hash = hash_text(op);
  DeviceHash device_hash = item == 0 ? copy_to_host(op, operands) : DeviceHash();
  const std::lock_guard lock(mutex_);
  shard->id_ = next_id_++;
  shard->temporary_ = temporary;
  shards_.push_back(shard);
  add_device_hash(std::move(device_hash), *shard);
  const uint64_t kind = mix(shard->layout.numel(), static_cast<uint64_t>(shard->dtype));
  digest_ = mix(digest_, kind);
  set_history(*shard, mix(kind, mix(op_hash, operands.hash(item))));
  shard->now_.written = mark_stream(shard->now_.data.device());
  shard->now_.device_hashes = compared_hashes_ + std::ssize(device_hashes_);
  shard->settled_version_ = -1;
  record(*shard, op, op_hash, operands.hash(item));
  ++writes_;
}

void ShardStore::begin_write(StoredShards shards, std::string_view op, bool in_place,
                             const OperandHashes& operands) {
  for (StoredShard* shard : shards) {
    copy_leases_out(*shard);
  }
  begin_version(shards, op, in_place, operands);
}

void ShardStore::begin_version(StoredShards shards, std::string_view op, bool in_place,
                               const OperandHashes& operands) {
  const uint64_t op_hash = hash_text(op);
  DeviceHash device_hash = copy_to_host(op, operands);
  std::unique_lock lock(mutex_);
  std::vector<at::Tensor> copies = copy_before_write(shards, in_place, lock);
  if (!shards.empty()) {
    add_device_hash(std::move(device_hash), *shards.front());
  }
  for (size_t item = 0; item < shards.size(); ++item) {
    StoredShard& shard = *shards[item];
    if (!shard.writing_) {  // Or it is listed twice.
      if (!in_place || shard.read_) {
        shard.retired_.push_back(shard.now_);
        shard.now_.data = std::move(copies[item]);
        shard.read_ = false;
        shard.loan_.reset();
      }
      shard.writing_ = true;
      shard.history_before_ = shard.now_.version.history;
      set_history(shard, operands.replaces() ? shard.layout.numel() : shard.history_before_);
      shard.norm_.reset();
      ++shard.now_.version.number;
      ++shard.generation_;
    }
    set_history(shard, mix(shard.now_.version.history, mix(op_hash, operands.hash(item))));
    shard.now_.device_hashes = compared_hashes_ + std::ssize(device_hashes_);
    record(shard, op, op_hash, operands.hash(item), operands.replaces());
    ++writes_;
  }
}

void ShardStore::fail_write(StoredShards shards) {
  constexpr std::string_view kFailed = "a write that raised an error";
  const std::lock_guard lock(mutex_);
  for (StoredShard* shard : shards) {
    set_history(*shard, mix(shard->now_.version.history, shard->history_before_));
    record(*shard, kFailed, 0, 0);
    ++writes_;
  }
}

void ShardStore::expect_alike(const StoredShard& shard, std::string_view what, uint64_t value) {
  const std::lock_guard lock(mutex_);
  record(shard, what, mix(hash_text(what), value), value);
}

uint64_t ShardStore::device_hash(std::span<const Snapshot> snapshots) {
  std::unique_lock lock(mutex_);
  const int64_t compared = compared_hashes_;
  int64_t count = 0;
  for (const Snapshot& snapshot : snapshots) {
    count = std::max(count, snapshot.device_hashes - compared);
  }
  // A fence that ends meanwhile has compared them itself.
  while (compared == compared_hashes_ && std::ssize(running_hashes_) <= count) {
    const size_t known = running_hashes_.size();
    const DeviceHash next = device_hashes_[known - 1];
    lock.unlock();
    next.copied->synchronize();
    const uint64_t hash = fingerprint(next.bytes);
    lock.lock();
    if (compared == compared_hashes_ && known == running_hashes_.size()) {
      running_hashes_.push_back(mix(running_hashes_.back(), hash));
    }
  }
  return compared == compared_hashes_ ? running_hashes_[count] : 0;
}

StreamPoint ShardStore::last_device_hash() const {
  return device_hashes_.empty() ? nullptr : device_hashes_.back().copied;
}

void ShardStore::digest_device_hashes() {
  for (const DeviceHash& one : device_hashes_) {  // Only this thread changes the list.
    if (!one.copied->query()) {                   // It came from another stream than the last.
      one.copied->synchronize();
    }
    expect_alike(*one.shard, one.op, fingerprint(one.bytes));
  }
  comparing_ = true;
}

void ShardStore::set_norm(StoredShard& shard, Statistic norm) {
  const std::lock_guard lock(mutex_);
  shard.norm_ = std::move(norm);
}

void ShardStore::invalidate_caches() {
  const std::lock_guard lock(mutex_);
  for (const StoredShardPtr& shard : shards_) {
    ++shard->generation_;
    shard->norm_.reset();
    shard->settled_version_ = -1;
  }
}

void ShardStore::invalidate(StoredShard& shard) {
  const std::lock_guard lock(mutex_);
  ++shard.generation_;
  shard.norm_.reset();
}

std::vector<StoredShardPtr> ShardStore::shards() {
  const std::lock_guard lock(mutex_);
  return shards_;
}

void ShardStore::end_write(StoredShards shards) {
  const std::lock_guard lock(mutex_);
  const StoredShard* previous = nullptr;
  for (StoredShard* shard : shards) {
    const bool shared =
        previous != nullptr && previous->now_.data.device() == shard->now_.data.device();
    shard->now_.written = shared ? previous->now_.written : mark_stream(shard->now_.data.device());
    shard->writing_ = false;
    ++shard->generation_;
    previous = shard;
  }
}

void ShardStore::mark_read(StoredShard& shard) {
  const std::lock_guard lock(mutex_);
  shard.read_ = true;
}

void ShardStore::release(StoredShard& shard) {
  const std::lock_guard lock(mutex_);
  shard.freed_ = true;
  if (shard.temporary_ && !shard.read_) {
    shard.now_.data.reset();
  }
}

void ShardStore::move_home(StoredShard& shard, at::Tensor home) {
  const std::lock_guard lock(mutex_);
  shard.home_ = std::move(home);
  shard.loan_.reset();
  return_home(shard);
}

std::shared_ptr<void> ShardStore::lend(StoredShard& shard) {
  const at::Tensor copy = shard.is_at_home() ? shard.home_.clone() : at::Tensor();
  std::shared_ptr<void> loan = shard.loan_.lock();
  const std::lock_guard lock(mutex_);
  if (copy.defined()) {
    shard.now_.data = copy;
    shard.now_.written = mark_stream(copy.device());
    shard.home_generation_ = shard.generation_;
  }
  loan = loan ? loan : std::make_shared<bool>();
  shard.loan_ = loan;
  return loan;
}

std::shared_ptr<Lease> ShardStore::lease(StoredShard& shard) {
  auto lease = std::make_shared<Lease>(shard.now_.data, mark_stream(shard.now_.data.device()));
  std::erase_if(shard.leases_, [](const auto& old) { return old.expired(); });
  shard.leases_.push_back(lease);
  return lease;
}

void ShardStore::copy_leases_out(StoredShard& shard) {
  for (; !shard.leases_.empty(); shard.leases_.pop_back()) {
    if (const std::shared_ptr<Lease> lease = shard.leases_.back().lock()) {
      lease->copy_out();
    }
  }
}

ShardStore::Lookup ShardStore::find(int64_t epoch, int64_t id, Version wanted) {
  using State = Lookup::State;
  const std::lock_guard lock(mutex_);
  if (epoch > epoch_ || id >= next_id_) {
    return {State::kLater, {}};
  }
  const auto place = place_of(id);
  if (place == shards_.end() || (*place)->id_ != id) {
    return {State::kGone, {}};
  }
  StoredShard& shard = **place;
  const int64_t version = shard.now_.version.number;
  if (wanted.number > version || (wanted.number == version && shard.writing_)) {
    return {wanted.number > version ? State::kLater : State::kBeingWritten, {}, shard.name};
  }
  const auto old = std::ranges::find(shard.retired_, wanted.number, [](const Snapshot& snapshot) {
    return snapshot.version.number;
  });
  const Snapshot& snapshot = old != shard.retired_.end() ? *old : shard.now_;
  if (snapshot.version.number != wanted.number || !snapshot.data.defined()) {
    return {State::kGone, {}, shard.name};
  }
  if (snapshot.version != wanted) {
    return {State::kDiffers, {}, shard.name};
  }
  shard.read_ = shard.read_ || &snapshot == &shard.now_;
  return {State::kReady, snapshot, shard.name};
}

ShardStore::Holdings ShardStore::holdings() {
  const std::lock_guard lock(mutex_);
  Holdings holdings{{}, false, false};
  holdings.held.reserve(shards_.size());
  for (const StoredShardPtr& shard : shards_) {
    holdings.held.push_back(!shard->freed_);
    holdings.away_from_home =
        holdings.away_from_home || (shard->has_home() && !shard->is_home_current());
    holdings.unsettled = holdings.unsettled || (shard->has_home() && !shard->is_settled());
  }
  return holdings;
}

void ShardStore::settle(const std::vector<bool>& held_anywhere, bool pausing) {
  const std::lock_guard lock(mutex_);
  journal_.clear();
  digest_ = 0;
  size_t kept = 0;
  for (size_t index = 0; index < shards_.size(); ++index) {
    StoredShard& shard = *shards_[index];
    shard.retired_.clear();
    shard.read_ = shard.temporary_ = false;
    if (!held_anywhere[index] && !(pausing && shard.has_home())) {
      shard.now_.data.reset();
      shard.home_.reset();
      continue;
    }
    if (!pausing) {
      return_home(shard);
      shard.settled_version_ = shard.writing_ ? -1 : shard.now_.version.number;
    }
    std::swap(shards_[kept++], shards_[index]);
  }
  shards_.resize(kept);
}

void ShardStore::start_epoch() {
  const std::lock_guard lock(mutex_);
  if (std::exchange(comparing_, false)) {
    compared_hashes_ += std::ssize(std::exchange(device_hashes_, {}));
    running_hashes_.resize(1);
  }
  ++epoch_;
}

void ShardStore::pass_barrier() {
  at_barrier_ = false;
  ++barriers_;
}

uint64_t ShardStore::digest() {
  const std::lock_guard lock(mutex_);
  return mix(digest_, histories_);
}

bool ShardStore::empty() {
  const std::lock_guard lock(mutex_);
  return shards_.empty();
}

std::vector<std::string> ShardStore::journal() {
  const std::lock_guard lock(mutex_);
  std::vector<std::string> lines(journal_.size());
  std::unordered_set<const StoredShard*>
      replaced;  // What was written to those before does not matter.
  for (size_t index = journal_.size(); index-- > 0;) {
    const auto& [op, shard, operands, replaces] = journal_[index];
    lines[index] = c10::str(op, " on ", shard->name, " (", shard->layout.numel(), " elements)\t",
                            replaced.contains(shard) ? 0 : operands);
    if (replaces) {
      replaced.insert(shard);
    }
  }
  return lines;
}

std::vector<StoredShardPtr> ShardStore::freed() {
  const std::lock_guard lock(mutex_);
  std::vector<StoredShardPtr> found;
  std::ranges::copy_if(shards_, std::back_inserter(found), [](const StoredShardPtr& shard) {
    return shard->freed_ && shard->now_.data.defined() && !shard->home_.defined();
  });
  return found;
}

void ShardStore::drop(std::span<const StoredShardPtr> shards) {
  std::vector<at::Tensor> dropped;  // Freed once the lock is released.
  const std::lock_guard lock(mutex_);
  for (const StoredShardPtr& shard : shards) {
    dropped.push_back(std::move(shard->now_.data));
  }
}

}  // namespace lazyshard
