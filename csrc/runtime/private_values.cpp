#include "csrc/runtime/private_values.h"

#include <bit>
#include "csrc/control/agreement.h"
#include "csrc/runtime/runtime.h"
#include "csrc/tensor/geometry.h"
#include "csrc/util/hash.h"

namespace lazyshard {
namespace {

constexpr std::string_view kReconciling = "the comparison of private tensors";

// A whole tensor's print is the sum of its parts', so the shards' needs no gather.
uint64_t print_of_part(const Shard& shard, const at::Tensor& part, int rank) {
  return part.numel() > 0 ? mix(rank, fingerprint(shard.offloaded ? part.cpu() : part)) : 0;
}

}  // namespace

std::optional<PrivateValues::Entry> PrivateValues::find(const Shard& shard) const {
  const std::lock_guard lock(mutex_);
  const auto found = entries_.find(shard.id());
  return found != entries_.end() ? std::optional(found->second) : std::nullopt;
}

void PrivateValues::put(Entry entry) {
  Shard& shard = *entry.shard;
  const std::lock_guard lock(mutex_);
  if (!shard.is_freed()) {
    std::swap(entries_[shard.id()], entry);
    shard.is_private = true;
  }
}

std::vector<PrivateValues::Entry> PrivateValues::entries() const {
  std::vector<Entry> all;
  const std::lock_guard lock(mutex_);
  all.reserve(entries_.size());
  for (const auto& [id, entry] : entries_) {
    all.push_back(entry);
  }
  return all;
}

void PrivateValues::set(const ShardPtr& shard, at::Tensor value) {
  has_diverged_ = has_diverged_ || value.defined();
  runtime_.store.invalidate(*shard);
  if (const auto entry = find(*shard); entry && entry->is_borrowed) {
    value.defined() ? entry->value.copy_(value) : entry->value.zero_();
  } else {
    StreamPoint written = value.defined() ? mark_stream(shard->device) : nullptr;
    put({shard, std::move(value), std::move(written)});
  }
}

void PrivateValues::borrow(const ShardPtr& shard, at::Tensor buffer) {
  runtime_.store.invalidate(*shard);
  put({.shard = shard, .value = std::move(buffer), .is_borrowed = true});
}

bool PrivateValues::is_borrowed(const Shard& shard) const {
  const auto entry = shard.is_private ? find(shard) : std::nullopt;
  return entry && entry->is_borrowed;
}

bool PrivateValues::is_zeroed(const Shard& shard) const {
  const auto entry = shard.is_private ? find(shard) : std::nullopt;
  return entry && !entry->value.defined();
}

at::Tensor PrivateValues::read(const Shard& shard) const {
  const auto entry = find(shard);
  at::Tensor copy = allocate_elements(shard.layout.numel(), shard.dtype, shard.device, false);
  if (!entry || !entry->value.defined()) {
    return copy.zero_();
  }
  wait_for(entry->written);
  if (!entry->is_borrowed) {
    record_current_stream(entry->value);
  }
  return copy.copy_(entry->value);
}

void PrivateValues::end(Shard& shard) {
  if (is_borrowed(shard)) {
    set(find(shard)->shard, runtime_.gathers.request_whole(shard));
  } else if (shard.is_private) {
    forget(shard);
    runtime_.store.invalidate(shard);
  }
}

void PrivateValues::forget(Shard& shard) {
  decltype(entries_)::node_type entry;  // Freed once the lock is released.
  const std::lock_guard lock(mutex_);
  entry = entries_.extract(shard.id());
  shard.is_private = false;
}

uint64_t PrivateValues::print_of(Entry entry) {
  if (entry.print) {
    return *entry.print;
  }
  const Shard& shard = *entry.shard;
  wait_for(entry.written);
  const at::Tensor value = entry.value.defined() ? entry.value : read(shard);
  uint64_t print = 0;
  for (int rank = 0; rank < runtime_.channel.size(); ++rank) {
    print += print_of_part(shard, part_of(value, shard.layout, rank), rank);
  }
  entry.print = print;
  put(std::move(entry));
  return print;
}

PrivateValues::Ballot PrivateValues::ballot() {
  Ballot ballot{entries()};
  for (Entry& entry : ballot.entries) {
    auto value = static_cast<uint64_t>(entry.is_borrowed);
    if (entry.value.defined() && !entry.is_borrowed) {
      entry.print = value = print_of(entry);
    }
    ballot.digest = mix(mix(ballot.digest + 1, entry.shard->id()), value);
  }
  return ballot;
}

// Every rank has this value, and writes its part.
void PrivateValues::share(const Entry& entry) {
  Shard& shard = *entry.shard;
  StoredShard* const stored = &shard;
  OperandHashes operands;
  operands.replace();
  operands.add(0, runtime_.store.epoch());
  std::ranges::for_each(runtime_.transports.all(), &Transport::note_writer);
  runtime_.store.begin_write({&stored, 1}, kReconciling, /*in_place=*/true, operands);
  if (entry.value.defined()) {
    wait_for(entry.written);
    record_current_stream(entry.value);
    shard.data().copy_(part_of(entry.value, shard.layout, runtime_.channel.rank()));
  } else {
    shard.data().zero_();
  }
  runtime_.store.end_write({&stored, 1});
  forget(shard);
}

std::vector<ShardPtr> PrivateValues::private_anywhere(const Ballot& mine) {
  const std::vector<StoredShardPtr> all = runtime_.store.shards();
  std::vector<bool> flags;
  flags.reserve(all.size());
  for (const StoredShardPtr& shard : all) {
    flags.push_back(mine.find(*shard) != nullptr);
  }
  flags = runtime_.mesh.vote(kReconciling, 0, {flags}).flags;
  std::vector<ShardPtr> found;
  for (size_t index = 0; index < all.size(); ++index) {
    if (flags[index]) {
      found.push_back(std::static_pointer_cast<Shard>(all[index]));
    }
  }
  return found;
}

const PrivateValues::Entry* PrivateValues::Ballot::find(const StoredShard& shard) const {
  const auto found = std::ranges::lower_bound(entries, shard.id(), {},
                                              [](const Entry& entry) { return entry.shard->id(); });
  return found != entries.end() && found->shard.get() == &shard ? &*found : nullptr;
}

std::vector<uint64_t> PrivateValues::prints_of_shards(const std::vector<ShardPtr>& shards) {
  std::vector<uint64_t> prints;
  for (const ShardPtr& shard : shards) {
    wait_for(shard->snapshot().written);
    prints.push_back(print_of_part(*shard, shard->data(), runtime_.channel.rank()));
  }
  all_reduce(runtime_.channel, std::span(prints), std::plus<>(), "for the shards' fingerprints");
  return prints;
}

bool PrivateValues::reconcile(const Ballot& mine, bool alike) {
  if (alike) {
    bool moved = false;
    for (const Entry& entry : mine.entries) {
      if (!entry.is_borrowed) {
        share(entry);
        moved = moved || entry.shard->has_home();
      }
    }
    return moved;
  }
  // A rank that has dropped the tensor votes for the shards' value: it could write no other.
  enum Flag : ptrdiff_t { kIsInShards = kValueFlags, kIsBorrowed, kFlags };
  const std::vector<ShardPtr> shards = private_anywhere(mine);
  const std::vector<uint64_t> shared_prints = prints_of_shards(shards);
  std::vector<bool> flags;
  for (size_t index = 0; index < shards.size(); ++index) {
    const Entry* entry = mine.find(*shards[index]);
    const bool borrowed = entry != nullptr && entry->is_borrowed;
    const uint64_t print = entry != nullptr && !borrowed ? print_of(*entry) : shared_prints[index];
    append_value(flags, print);
    flags.insert(flags.end(), {print == shared_prints[index], borrowed});
  }
  flags = runtime_.mesh.vote(kReconciling, 1, {flags}).flags;
  for (size_t index = 0; index < shards.size(); ++index) {
    Shard& shard = *shards[index];
    const auto first = static_cast<ptrdiff_t>(index) * kFlags;
    runtime_.store.invalidate(shard);
    if (flags[first + kIsBorrowed] || !is_one_value(flags, first)) {
      if (!shard.is_private && !shard.is_freed()) {
        set(shards[index], runtime_.gathers.request_whole(shard));
      }
    } else if (flags[first + kIsInShards]) {
      forget(shard);
    } else {
      share(*mine.find(shard));
    }
  }
  return std::ranges::any_of(shards, [](const ShardPtr& shard) { return shard->has_home(); });
}

void PrivateValues::note_whole_state(const at::Tensor& state, const Shard& parameter) {
  const std::lock_guard lock(mutex_);
  whole_state_.insert_or_assign(
      state.unsafeGetTensorImpl(),
      State{Parameters::Entry(state.getIntrusivePtr()), parameter.counters->model});
  if (std::has_single_bit(whole_state_.size())) {
    std::erase_if(whole_state_, [](const auto& entry) { return entry.second.tensor.expired(); });
  }
}

int64_t PrivateValues::count_bytes(const Counters& model) const {
  int64_t bytes = 0;
  for (const Entry& entry : entries()) {
    const bool counts = entry.shard->counters.get() == &model && entry.value.defined();
    bytes += counts ? entry.shard->whole_bytes() : 0;
  }
  std::unique_lock lock(mutex_);
  const auto whole_state = whole_state_;
  lock.unlock();
  for (const auto& [address, state] : whole_state) {
    const at::Tensor tensor(state.tensor.lock());
    if (state.model == model.model && tensor.defined() && ShardedStorage::of(tensor) == nullptr) {
      bytes += tensor.numel() * tensor.element_size();
    }
  }
  return bytes;
}

void PrivateValues::warn_of_step(const Shard& parameter) {
  if (!is_borrowed(parameter) && !parameter.counters->has_warned.exchange(true)) {
    TORCH_WARN("lazyshard: the ranks hold different values of ", parameter.name, ", so rank ",
               runtime_.channel.global_rank(),
               " keeps and steps it whole, as under DDP. It is sharded again once they agree. "
               "lazyshard.stats(model).private_bytes says what that costs.");
  }
}

}  // namespace lazyshard
