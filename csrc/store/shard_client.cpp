#include "csrc/store/shard_client.h"

#include "csrc/store/norms.h"
#include "csrc/util/hash.h"

namespace lazyshard {
namespace {

// Calls `visit(first, count)` for runs that fit in one request.
template <typename Visit>
void in_requests(size_t total, Visit visit) {
  for (size_t first = 0; first < total; first += ReadRequest::kMaxItems) {
    visit(first, std::min(ReadRequest::kMaxItems, total - first));
  }
}

}  // namespace

int64_t ShardClient::count_requests(size_t tensors) const {
  const size_t each = (tensors + ReadRequest::kMaxItems - 1) / ReadRequest::kMaxItems;
  return static_cast<int64_t>(each) * (channel_.size() - 1);
}

ReadRequest ShardClient::make_request(std::span<const ReadTarget> targets) {
  ReadRequest request{.tag = static_cast<int>(tags::kFirstReply + requests_++ % tags::kReplies),
                      .epoch = store_.epoch(),
                      .writes = store_.writes(),
                      .barriers = store_.barriers()};
  std::vector<Snapshot> snapshots;
  for (const auto& [shard, offset, dtype] : targets) {
    TORCH_CHECK(!shard->is_being_written(), "lazyshard: rank ", channel_.global_rank(), " read ",
                shard->name,
                " while it was being written. Read gradients once backward() has returned.");
    store_.mark_read(*shard);
    request.items.push_back({shard->id(), shard->version(), dtype});
    snapshots.push_back(shard->snapshot());
  }
  request.newest = std::ranges::max(targets, {}, [](const ReadTarget& target) {
                     return target.shard->id();
                   }).shard->name;
  request.device_hash = store_.device_hash(snapshots);
  return request;
}

std::optional<uint64_t> ShardClient::subject_of(std::span<const ReadTarget> targets) {
  uint64_t subject = store_.epoch();
  std::vector<Snapshot> snapshots;
  for (const auto& [shard, offset, dtype] : targets) {
    if (shard->is_being_written()) {
      return std::nullopt;
    }
    subject = mix(mix(subject, shard->id()), static_cast<uint64_t>(dtype));
    subject = mix(mix(subject, shard->version().number), shard->version().history);
    if (!shard->device.is_cpu()) {
      snapshots.push_back(shard->snapshot());
    }
  }
  return mix(subject, store_.device_hash(snapshots));
}

void ShardClient::request_parts(std::span<const ReadTarget> targets, Exchange& exchange,
                                c10::function_ref<Span(const ReadTarget&, int peer)> place) {
  channel_.watchdog().check(kReadable);
  in_requests(targets.size(), [&](size_t first, size_t count) {
    const ReadRequest request = make_request(targets.subspan(first, count));
    const Message message = request.to_message();
    for (const int peer : channel_.peers()) {
      std::vector<Span> parts;
      for (const ReadTarget& target : targets.subspan(first, count)) {
        parts.push_back(place(target, peer));
      }
      // A request that nobody waits for could be heard after its tensors are gone.
      if (std::ranges::any_of(parts, &Span::size)) {
        channel_.post(peer, message);
        exchange.receive(peer, request.tag, parts);
      }
    }
  });
}

int64_t ShardClient::request_ranges(StoredShard& shard, c10::ArrayRef<ElementRange> ranges,
                                    Exchange& exchange, std::byte* host) {
  channel_.watchdog().check(kReadable);
  const std::array target{ReadTarget{&shard, 0, shard.dtype}};
  int64_t count = 0;
  for (const int peer : channel_.peers()) {
    const std::vector<RangePart> parts = shard.layout.parts_of(ranges, peer);
    for (size_t first = 0; first < parts.size(); first += ReadRequest::kMaxRanges, ++count) {
      ReadRequest request = make_request(target);
      std::vector<Span> places;
      for (const auto& [in_shard, place] : std::span(parts).subspan(
               first, std::min(ReadRequest::kMaxRanges, parts.size() - first))) {
        request.ranges.push_back(in_shard);
        places.push_back({host + place * shard.itemsize(), in_shard.length * shard.itemsize()});
      }
      channel_.post(peer, request.to_message());
      exchange.receive(peer, request.tag, places);
    }
  }
  return count;
}

std::vector<double> ShardClient::norms(StoredShards shards, double order) {
  channel_.watchdog().check(kReadable);
  const Fault tolerated = channel_.watchdog().fault();
  const auto count = std::ssize(shards);
  const at::Tensor answers =
      allocate_bytes(channel_.size() * count * int64_t{sizeof(double)}, at::kCPU);
  auto* partial = reinterpret_cast<double*>(span_of(answers).data);
  Exchange exchange(channel_);
  exchange.keep(answers);
  std::vector<ReadTarget> targets;
  std::vector<Snapshot> mine;
  for (StoredShard* shard : shards) {
    targets.push_back({shard, 0, shard->dtype});
    mine.push_back(shard->snapshot());
  }
  in_requests(shards.size(), [&](size_t first, size_t length) {
    ReadRequest request = make_request(std::span(targets).subspan(first, length));
    request.norm_order = order;
    for (const int peer : channel_.peers()) {
      channel_.post(peer, request.to_message());
      exchange.receive(peer, request.tag,
                       {reinterpret_cast<std::byte*>(partial + peer * count + first),
                        static_cast<int64_t>(length * sizeof(double))});
    }
  });
  for (int64_t index = 0; index < count; ++index) {  // On the CPU, to get its server's bits.
    wait_for(mine[index].written);
    partial[channel_.rank() * count + index] =
        order == ReadRequest::kVersionsOnly
            ? 0
            : partial_norm(mine[index].data.cpu(), order).item<double>();
  }
  channel_.await(exchange, "for the parts of a norm", tolerated);

  std::vector<double> norms(partial, partial + count);
  for (int64_t index = count; index < channel_.size() * count; ++index) {
    norms[index % count] = combine_norms(norms[index % count], partial[index], order);
  }
  return norms;
}

}  // namespace lazyshard
