#include "csrc/runtime/gather/gathers.h"

#include "csrc/tensor/geometry.h"
#include "csrc/transport/request.h"
#include "csrc/util/profiler_scope.h"

namespace lazyshard {
namespace {

constexpr std::string_view kReading = "for the owners of a tensor that it reads";
constexpr std::string_view kGathering = "for the others to gather with it";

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

}  // namespace

bool Gathers::must_request() const {
  const Fault fault = channel_.watchdog().fault();
  return channel_.size() > 1 &&
         (is_in_signal_handler() || (fault != Fault::kNone && fault <= kReadable));
}

bool Gathers::can_view(const Shard& shard) const {
  const Unit* unit = shard.gather.unit;
  return !epoch_.writes_in_place() && unit != nullptr && unit->layout.view.defined() &&
         (shard.is_settled() || (channel_.size() == 1 && shard.is_at_home()));
}

bool Gathers::can_pull(const Shard& shard) const {
  return Unit::is_pulled(shard) && shard.is_settled() && !epoch_.writes_in_place() &&
         !must_request();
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

void Gathers::count(std::span<const ReadTarget> targets, bool is_request,
                    Counters& counters) const {
  ++counters.gathers;
  counters.planned_gathers += is_request ? 0 : 1;
  for (const auto& [shard, offset, dtype] : targets) {
    counters.received_bytes +=
        (shard->layout.numel() - shard->layout.length(channel_.rank())) * size_of(dtype);
  }
}

TransferPtr Gathers::try_offer(Transport& transport, int64_t weight,
                               std::span<const ReadTarget> targets, const at::Tensor& out) {
  const std::optional<uint64_t> subject = client_.subject_of(targets);
  if (!subject) {
    return nullptr;
  }
  std::vector<GatherPart> parts;
  for (const auto& [shard, offset, dtype] : targets) {
    parts.push_back({shard->layout, shard->data(), offset, dtype});
  }
  return transport.offer_gather({*subject, weight}, parts, out);
}

TransferPtr Gathers::ask_owners(std::span<const ReadTarget> targets, const at::Tensor& out,
                                Counters& counters) {
  counters.requests += client_.count_requests(targets.size());
  return request(channel_, client_, targets, out);
}

at::Tensor Gathers::read_alone(Shard& shard, bool keeps) {
  Counters& counters = *shard.counters;
  const ProfilerScope waiting("gather", shard.name, &counters.gather_wait_ns);
  const Fault tolerated = channel_.watchdog().fault();
  const Unit* unit = shard.gather.unit;
  Transport* transport = unit != nullptr ? unit->transport : transports_.find(shard.device);
  const bool offers = transport != nullptr && transport->takes_offers(Occasion::kInStep) &&
                      in_step_() && !must_request();
  const at::Tensor buffer = allocate_bytes(
      (offers ? shard.layout.padded_numel() : shard.layout.numel()) * shard.itemsize(),
      shard.device);
  std::array target{ReadTarget{&shard, 0, shard.dtype}};

  TransferPtr transfer;
  if (offers) {
    transfer = try_offer(*transport, /*weight=*/0, target, buffer);
  } else if (can_pull(shard)) {
    transfer = transport->pull(unit->layout, target, buffer);
  }
  if (transfer) {
    lock_.while_waiting([&] {
      channel_.await(*transfer, kGathering);
      channel_.await_on_host(keeps ? transfer->end() : nullptr, "for its device");
    });
  }
  const bool is_request = !transfer || transfer->was_declined();
  if (is_request) {
    transfer = ask_owners(target, buffer, counters);
    lock_.while_waiting([&] { channel_.await(*transfer, kReading, tolerated); });
  }
  count(target, is_request, counters);
  return buffer.narrow(0, 0, shard.whole_bytes());
}

at::Tensor Gathers::read_ranges(Shard& shard, c10::ArrayRef<ElementRange> ranges, int64_t count) {
  Counters& counters = *shard.counters;
  const ProfilerScope waiting("gather rows", shard.name, &counters.gather_wait_ns);
  const Unit* unit = shard.gather.unit;
  at::Tensor out = allocate_elements(count, shard.dtype, shard.device, /*offloaded=*/false);
  const TransferPtr transfer =
      can_pull(shard) ? unit->transport->pull_ranges(unit->member(shard), ranges, out)
                      : request_ranges(channel_, client_, shard, ranges, out, counters.requests);
  lock_.while_waiting([&] { channel_.await(*transfer, kReading); });
  for (const RangePart& own : shard.layout.parts_of(ranges, channel_.rank())) {
    count -= own.in_shard.length;
  }
  counters.received_bytes += count * shard.itemsize();
  ++counters.row_reads;
  return out;
}

at::Tensor Gathers::request_whole(Shard& shard) {
  const at::Tensor buffer = allocate_bytes(shard.whole_bytes(), shard.device);
  const std::array target{ReadTarget{&shard, 0, shard.dtype}};
  const TransferPtr transfer = ask_owners(target, buffer, *shard.counters);
  lock_.while_waiting([&] { channel_.await(*transfer, kReading); });
  count(target, /*is_request=*/true, *shard.counters);
  return to_memory_order(buffer.view(shard.dtype), shard.layout);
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

void Gathers::note_contents(CacheEntry& entry, bool are_valid) {
  for (const auto& [shard, offset, dtype] : entry.targets) {
    const size_t index = static_cast<const Shard*>(shard)->gather.index;
    entry.generations[index] = are_valid ? shard->generation() : -1;
    entry.dtypes[index] = dtype;
  }
}

void Gathers::start(Unit& unit, std::optional<size_t> step, const Shard* needed) {
  CacheEntry& entry = unit.entry;
  const auto& members = unit.layout.members;
  count_rider(unit);
  entry.targets.clear();
  for (size_t index = 0; index < members.size(); ++index) {
    Shard& shard = *unit.shards[index];
    if (unit.contains(shard) && !unit.is_current(shard) && !can_view(shard) &&
        (&shard == needed || !shard.gather.rows.is_left_out())) {
      entry.targets.push_back({&shard, members[index].whole_offset, unit.wanted_dtype(index)});
    }
  }
  if (entry.targets.empty()) {
    return;
  }
  const ProfilerScope gathering("gather", unit.name);
  channel_.watchdog().check(kReadable);
  unit.cache->streams().overtake(unit.layout.device());
  const auto is_pullable = [&](const ReadTarget& target) {
    return can_pull(*static_cast<const Shard*>(target.shard));
  };
  TransferPtr transfer;
  if (std::ranges::all_of(entry.targets, is_pullable)) {
    transfer = unit.transport->pull(unit.layout, entry.targets, entry.buffer);
  } else if (unit.transport->takes_offers(step ? Occasion::kPlanned : Occasion::kUnplanned)) {
    const int64_t weight = step ? 2 + static_cast<int64_t>(*step) : 1;
    transfer = try_offer(*unit.transport, weight, entry.targets, entry.buffer);
  }
  entry.is_request = !transfer;
  entry.arriving =
      transfer ? std::move(transfer) : ask_owners(entry.targets, entry.buffer, *unit.counters);
  entry.unread = true;
  arriving_.push_back(&unit);
  note_contents(entry, /*are_valid=*/true);
}

void Gathers::await(Unit& unit) {
  CacheEntry& entry = unit.entry;
  while (const std::shared_ptr<Transfer> transfer = entry.arriving) {
    if (entry.pins == 0) {
      transfer->withdraw();
    }
    lock_.while_waiting([&, doing = entry.is_request ? kReading : kGathering] {
      const ProfilerScope waiting("wait", unit.name, &unit.counters->gather_wait_ns);
      SharedTransfer shared(*transfer, entry.polling);
      channel_.await(shared, doing);
    });
    if (entry.arriving != transfer) {
      continue;
    }
    if (!transfer->was_declined()) {
      unit.cache->streams().hold_until(transfer->end());
      if (!entry.is_rider) {
        count(entry.targets, entry.is_request, *unit.counters);
      }
    } else if (entry.pins > 0) {
      unit.cache->streams().overtake(unit.layout.device());  // Another may have started it.
      entry.arriving = ask_owners(entry.targets, entry.buffer, *unit.counters);
      entry.is_request = true;
      note_contents(entry, /*are_valid=*/true);
      continue;
    } else {
      note_contents(entry, /*are_valid=*/false);
      entry.unread = entry.is_rider = false;
    }
    entry.arriving.reset();
    std::erase(arriving_, &unit);
  }
}

void Gathers::await_all() {
  while (!arriving_.empty()) {
    await(*arriving_.front());
  }
}

void Gathers::note_riders() {
  for (Unit* unit : arriving_) {
    unit->entry.is_rider = true;
  }
}

// One that is still arriving is counted like any other, when it is there.
void Gathers::count_rider(Unit& unit) {
  if (CacheEntry& entry = unit.entry; std::exchange(entry.is_rider, false) && !entry.arriving) {
    count(entry.targets, /*is_request=*/false, *unit.counters);
  }
}

void Gathers::disown_prefetches() {
  for (Unit* unit : arriving_) {
    unit->entry.unread = false;
  }
}

}  // namespace lazyshard
