#include "csrc/transport/ledger.h"

#include <algorithm>
#include <unordered_set>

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

void Ledger::record(const Shard& shard, std::string_view op, uint64_t op_hash, uint64_t operands,
                    bool replaces) {
  digest_ = mix(mix(digest_, shard.id), op_hash);
  if (journal_.size() < kJournalLimit) {
    journal_.push_back({op, &shard, operands, replaces});
  }
}

void Ledger::set_history(Shard& shard, uint64_t history) {
  histories_ +=
      mix(shard.id, history) - mix(shard.id, std::exchange(shard.now.stamp.history, history));
}

std::vector<ShardPtr>::iterator Ledger::place_of(int64_t id) {
  return std::ranges::lower_bound(shards_, id, {}, &Shard::id);
}

void Ledger::copy_device_hash(const Shard& shard, std::string_view op, const Operands& operands) {
  if (const at::Tensor bytes = operands.on_device(); bytes.defined()) {
    at::Tensor host = allocate_pinned(bytes.numel()).copy_(bytes, /*non_blocking=*/true);
    device_hashes_.push_back(
        {op, *place_of(shard.id), std::move(host), mark_stream(bytes.device())});
  }
}

void Ledger::add(const ShardPtr& shard, std::string_view op, const Operands& operands,
                 size_t item) {
  const uint64_t op_hash = hash_text(op);
  const std::lock_guard lock(mutex_);
  shard->id = next_id_++;
  shards_.push_back(shard);
  if (item == 0) {
    copy_device_hash(*shard, op, operands);
  }
  const uint64_t kind = mix(shard->layout.numel(), static_cast<uint64_t>(shard->dtype));
  digest_ = mix(digest_, kind);
  set_history(*shard, mix(kind, mix(op_hash, operands.hash(item))));
  shard->now.written = mark_stream(shard->now.data.device());
  shard->now.device_hashes = compared_hashes_ + std::ssize(device_hashes_);
  shard->settled_version = -1;
  record(*shard, op, op_hash, operands.hash(item));
  ++writes_;
}

void Ledger::begin_write(std::span<Shard* const> shards, std::string_view op, bool in_place,
                         const Operands& operands) {
  const uint64_t op_hash = hash_text(op);
  const std::lock_guard lock(mutex_);
  if (!shards.empty()) {
    copy_device_hash(*shards.front(), op, operands);
  }
  for (size_t item = 0; item < shards.size(); ++item) {
    Shard& shard = *shards[item];
    if (!shard.writing) {  // Or it is listed twice.
      if (!in_place || shard.read) {
        at::Tensor copy = shard.now.data.clone();
        shard.retired.push_back(shard.now);
        shard.now.data = std::move(copy);
        shard.read = false;
      }
      shard.writing = true;
      shard.history_before = shard.now.stamp.history;
      set_history(shard, operands.replaces() ? shard.layout.numel() : shard.history_before);
      shard.follows_origin = false;
      shard.norm.reset();
      ++shard.now.stamp.version;
      ++shard.edition;
    }
    set_history(shard, mix(shard.now.stamp.history, mix(op_hash, operands.hash(item))));
    shard.now.device_hashes = compared_hashes_ + std::ssize(device_hashes_);
    record(shard, op, op_hash, operands.hash(item), operands.replaces());
    ++writes_;
  }
}

void Ledger::fail_write(std::span<Shard* const> shards) {
  constexpr std::string_view kFailed = "a write that raised an error";
  const std::lock_guard lock(mutex_);
  for (Shard* shard : shards) {
    set_history(*shard, mix(shard->now.stamp.history, shard->history_before));
    record(*shard, kFailed, 0, 0);
    ++writes_;
  }
}

void Ledger::remark(const Shard& shard, std::string_view what, uint64_t value) {
  const std::lock_guard lock(mutex_);
  record(shard, what, mix(hash_text(what), value), value);
}

uint64_t Ledger::device_hash(std::span<const Content> contents) {
  std::vector<DeviceHash> due;
  {
    const std::lock_guard lock(mutex_);
    int64_t count = 0;
    for (const Content& content : contents) {
      count = std::max(count, content.device_hashes - compared_hashes_);
    }
    due.assign(device_hashes_.begin(), device_hashes_.begin() + count);
  }
  uint64_t hash = 0;
  for (const DeviceHash& one : due) {
    one.copied->synchronize();
    hash = mix(hash, fingerprint(one.bytes));
  }
  return hash;
}

StreamPoint Ledger::last_device_hash() const {
  return device_hashes_.empty() ? nullptr : device_hashes_.back().copied;
}

void Ledger::remark_device_hashes() {
  for (const DeviceHash& one : device_hashes_) {  // Only this thread changes the list.
    if (!one.copied->query()) {                   // It came from another stream than the last.
      one.copied->synchronize();
    }
    remark(*one.shard, one.op, fingerprint(one.bytes));
  }
  comparing_ = true;
}

void Ledger::forget_caches() {
  const std::lock_guard lock(mutex_);
  for (const ShardPtr& shard : shards_) {
    ++shard->edition;
    shard->norm.reset();
    shard->settled_version = -1;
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
    ++shard->edition;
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
  const auto place = place_of(wanted.id);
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
  return {State::kReady, content, shard.name};
}

Ledger::Account Ledger::open_fence() {
  const std::lock_guard lock(mutex_);
  Account account{{}, false};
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
  if (std::exchange(comparing_, false)) {
    compared_hashes_ += std::ssize(std::exchange(device_hashes_, {}));
  }
  ++epoch_;
}

void Ledger::pass_meeting() {
  at_meeting_ = false;
  ++meetings_;
}

uint64_t Ledger::digest() {
  const std::lock_guard lock(mutex_);
  return mix(digest_, histories_);
}

std::string Ledger::advice_on_writes() const {
  return c10::str("Every rank must make the same writes to sharded tensors.",
                  in_scope_
                      ? " That holds inside a step too. If the optimizer shares out its work, "
                        "as ZeroRedundancyOptimizer and distributed Muon do, use its form "
                        "for one device: the state is sharded already."
                      : "");
}

bool Ledger::empty() {
  const std::lock_guard lock(mutex_);
  return shards_.empty();
}

std::vector<std::string> Ledger::journal() {
  const std::lock_guard lock(mutex_);
  std::vector<std::string> lines(journal_.size());
  std::unordered_set<const Shard*> replaced;  // What was written to those before does not matter.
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
