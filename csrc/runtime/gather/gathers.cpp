#include "csrc/runtime/gather/gathers.h"

#include "csrc/util/profiler_scope.h"

namespace lazyshard {
namespace {

constexpr std::string_view kReading = "for the owners of a tensor that it reads";

// One thread's wait for a transfer that others may be waiting for too. They poll it in turn.
class SharedTransfer final : public Transfer {
 public:
  SharedTransfer(Transfer& transfer, std::mutex& polling)
      : transfer_(transfer), polling_(polling) {}

  bool poll() override {
    const std::lock_guard lock(polling_);
    const bool done = transfer_.poll();
    awaited_ = transfer_.awaited_rank();
    return done;
  }
  int awaited_rank() const override { return awaited_; }

 private:
  Transfer& transfer_;
  std::mutex& polling_;
  int awaited_ = -1;
};

bool is_settled(const Unit& unit) {
  return std::ranges::all_of(unit.shards, [&](const ShardPtr& shard) {
    return !unit.contains(*shard) || shard->is_settled();
  });
}

}  // namespace

bool Gathers::can_view(const Shard& shard) const {
  const Unit* unit = shard.gather.unit;
  return !epoch_.writes_in_place() && unit != nullptr && unit->layout.view.defined() &&
         (shard.is_settled() || (channel_.size() == 1 && shard.is_at_home()));
}

// A member that an op is reading cannot be replaced with another dtype.
bool Gathers::fits_cache(const Shard& shard, c10::ScalarType dtype) const {
  const Unit* unit = shard.gather.unit;
  if (epoch_.writes_in_place() || unit == nullptr) {
    return false;
  }
  const c10::ScalarType room = unit->member(shard).gather_dtype;
  return (room == shard.dtype || room == dtype) &&
         (unit->entry.pins == 0 || !unit->is_current(shard) || unit->holds(shard, dtype));
}

void Gathers::count_received(const StoredShard& shard, c10::ScalarType dtype,
                             Counters& counters) const {
  counters.received_bytes +=
      (shard.layout.numel() - shard.layout.length(channel_.rank())) * size_of(dtype);
}

at::Tensor Gathers::read_alone(Shard& shard) {
  at::Tensor buffer = allocate_bytes(shard.whole_bytes(), shard.device);
  Counters& counters = *shard.counters;
  ++counters.gathers;
  counters.requests += client_.count_requests(1);
  count_received(shard, shard.dtype, counters);
  const ReadTarget target{&shard, 0, shard.dtype};
  const ProfilerScope waiting("gather", shard.name, &counters.gather_wait_ns);
  const Fault tolerated = channel_.watchdog().fault();
  Transport& transport = shard.gather.unit != nullptr ? *shard.gather.unit->transport : reads_;
  const TransferPtr transfer = transport.read({&target, 1}, buffer);
  lock_.while_waiting([&] { channel_.await(*transfer, kReading, tolerated); });
  return buffer;
}

std::vector<double> Gathers::request_norms(std::span<Shard* const> shards, double order) {
  std::vector<double> norms;
  if (!shards.empty()) {
    shards.front()->counters->requests += client_.count_requests(shards.size());
    const std::vector<StoredShard*> stored(shards.begin(), shards.end());
    lock_.while_waiting([&] { norms = client_.norms(stored, order); });
  }
  return norms;
}

void Gathers::start(Unit& unit, int slot) {
  CacheEntry& entry = unit.entry;
  const auto& members = unit.layout.members;
  std::vector<ReadTarget> targets;
  for (size_t index = 0; index < members.size(); ++index) {
    Shard& shard = *unit.shards[index];
    if (unit.contains(shard) && !unit.is_current(shard) && !can_view(shard)) {
      targets.push_back({&shard, members[index].whole_offset, unit.wanted_dtype(index)});
    }
  }
  if (targets.empty()) {
    return;
  }
  const ProfilerScope gathering("gather", unit.name);
  unit.cache->streams().overtake(unit.layout.device());
  if (slot >= 0 && entry.pins == 0 && is_settled(unit)) {
    try {
      entry.arriving = channel_.watchdog().naming_losses(
          [&] { return unit.transport->gather(slot, entry.buffer); });
    } catch (...) {
      std::ranges::fill(entry.generations, -1);  // Part of the gather may have started.
      throw;
    }
  }
  entry.is_planned = entry.arriving != nullptr;
  if (entry.is_planned) {  // It brings every member, in the dtype that the plan has fixed.
    ++unit.counters->planned_gathers;
    targets.clear();
    for (size_t index = 0; index < members.size(); ++index) {
      if (Shard& shard = *unit.shards[index]; unit.contains(shard)) {
        targets.push_back({&shard, members[index].whole_offset, members[index].sent.scalar_type()});
      }
    }
  } else {
    entry.arriving = unit.transport->read(targets, entry.buffer);
    unit.counters->requests += client_.count_requests(targets.size());
  }
  ++unit.counters->gathers;
  entry.unread = true;
  arriving_.push_back(&unit);
  for (const auto& [shard, offset, dtype] : targets) {
    const size_t index = static_cast<const Shard*>(shard)->gather.index;
    entry.generations[index] = shard->generation();
    entry.dtypes[index] = dtype;
    count_received(*shard, dtype, *unit.counters);
  }
}

void Gathers::await(Unit& unit) {
  CacheEntry& entry = unit.entry;
  while (const std::shared_ptr<Transfer> transfer = entry.arriving) {
    lock_.while_waiting([&, doing = entry.is_planned ? "for a planned gather" : kReading] {
      const ProfilerScope waiting("wait", unit.name, &unit.counters->gather_wait_ns);
      SharedTransfer shared(*transfer, entry.polling);
      channel_.await(shared, doing);
    });
    if (entry.arriving == transfer) {
      entry.arriving.reset();
      std::erase(arriving_, &unit);
    }
  }
}

void Gathers::await_all() {
  while (!arriving_.empty()) {
    await(*arriving_.front());
  }
}

void Gathers::disown_prefetches() {
  for (Unit* unit : arriving_) {
    unit->entry.unread = false;
  }
}

}  // namespace lazyshard
