#include "csrc/transport/tcp/tcp_transport.h"

#include <cstring>

#include "csrc/control/exchange.h"
#include "csrc/transport/average.h"

namespace lazyshard {
namespace {

// Joining only offers this rank's chunks, which costs no memory. So offers run ahead and a peer
// seldom waits for one, and a nudge, which merely draws an offer, can come early.
constexpr int kOfferAhead = 8;
constexpr int kTicksBeforeOfferNudge = 3;

}  // namespace

TcpTransport::TcpTransport(Channel& channel, ShardClient& client, int id)
    : SlotTransport({"c10d", int64_t{16} << 20U, false}, {kOfferAhead, kTicksBeforeOfferNudge},
                    channel, id),
      client_(client) {}

TransferPtr TcpTransport::read(std::span<const ReadTarget> targets, const at::Tensor& out) {
  auto exchange = std::make_unique<Exchange>(channel_);
  exchange->keep(out);
  // The peers' parts land in place, or for an accelerator on the host first.
  std::vector<std::pair<at::Tensor, at::Tensor>> uploads;  // To and from.
  client_.request_parts(targets, *exchange, [&](const ReadTarget& target, int peer) {
    const Span place = target.shard->part_of(span_of(out).data + target.offset, peer, target.dtype);
    if (out.is_cpu()) {
      return place;
    }
    const at::Tensor host = allocate_pinned(place.size);
    exchange->keep(host);
    uploads.emplace_back(alias(place, at::kByte, out), host);
    return span_of(host);
  });
  for (const auto& [shard, offset, dtype] : targets) {
    const Span mine = shard->part_of(span_of(out).data + offset, channel_.rank(), dtype);
    if (shard->offloaded) {  // A copy, since the shard may be written before the upload.
      const at::Tensor host = allocate_pinned(mine.size).view(dtype).copy_(shard->data());
      uploads.emplace_back(alias(mine, dtype, out), host);
    } else if (dtype == shard->dtype) {
      copy_bytes(mine.data, span_of(shard->data()), shard->device);
    } else {
      alias(mine, dtype, out).copy_(shard->data());
    }
  }
  if (!out.is_cpu()) {
    exchange->then([uploads, device = out.device(), started = mark_stream(out.device())] {
      const OnSideStream on_side(Side::kUpload, device, started);
      for (const auto& [to, from] : uploads) {
        to.copy_(from, /*non_blocking=*/true);
      }
      mark_stream(device)->synchronize();
    });
  }
  return exchange;
}

// The offers stay open: what they send is not what a pause may write.
void TcpTransport::pause(int furthest) {
  const std::lock_guard lock(mutex_);
  join_before(furthest);
}

TransferPtr TcpTransport::join(int slot) {
  auto exchange = std::make_unique<Exchange>(channel_);
  std::vector<Span> chunks;
  for (const GatherLayout::Member& member : plan_[slot]->members) {
    chunks.push_back(span_of(member.sent));
    exchange->keep(member.sent);
  }
  for (const int peer : channel_.peers()) {
    exchange->send(peer, tags::kFirstSlot + slot, chunks, Parts::kPacked);
  }
  return exchange;
}

TransferPtr TcpTransport::claim(int slot, const at::Tensor& out) {
  auto exchange = std::make_unique<Exchange>(channel_);
  exchange->keep(out);
  for (const int peer : channel_.peers()) {
    std::vector<Span> chunks;
    for (const GatherLayout::Member& member : plan_[slot]->members) {
      chunks.push_back(member.chunk_in(out, peer));
    }
    exchange->receive(peer, tags::kFirstSlot + slot, chunks, Parts::kScattered);
  }
  for (const GatherLayout::Member& member : plan_[slot]->members) {
    copy_bytes(member.chunk_in(out, channel_.rank()).data, span_of(member.sent), at::kCPU);
  }
  return exchange;
}

TransferPtr TcpTransport::reduce_scatter(std::vector<GradSlice> slices) {
  const int rank = channel_.rank();
  auto exchange = std::make_unique<Exchange>(channel_);
  const std::vector<int64_t> offsets = slice_offsets(slices, rank);
  std::vector<std::byte*> inboxes(channel_.size());
  for (const int peer : channel_.peers()) {
    inboxes[peer] = exchange->scratch(offsets.back());
    std::vector<Span> parts;
    for (size_t index = 0; index < slices.size(); ++index) {
      parts.push_back({inboxes[peer] + offsets[index], slices[index].bytes_on(rank)});
    }
    exchange->receive(peer, tags::kReduce, parts, Parts::kPacked);
  }

  int64_t zero_bytes = 0;
  for (const GradSlice& slice : slices) {
    exchange->keep(slice.dense);
    zero_bytes =
        std::max(zero_bytes, slice.dense.defined() ? 0 : slice.length * size_of(slice.sent_as));
  }
  std::byte* zeros = nullptr;
  if (zero_bytes > 0) {
    zeros = exchange->scratch(zero_bytes);
    std::memset(zeros, 0, zero_bytes);
  }
  for (const int peer : channel_.peers()) {
    std::vector<Span> parts;
    parts.reserve(slices.size());
    for (const GradSlice& slice : slices) {
      parts.push_back(slice.dense.defined() ? slice.dense_for(peer)
                                            : Span{zeros, slice.bytes_on(peer)});
    }
    exchange->send(peer, tags::kReduce, parts, Parts::kScattered);
  }

  exchange->then([slices = std::move(slices), offsets, inboxes, rank] {
    std::vector<const std::byte*> sources(inboxes.size());
    for (size_t index = 0; index < slices.size(); ++index) {
      const GradSlice& slice = slices[index];
      for (size_t peer = 0; peer < inboxes.size(); ++peer) {
        sources[peer] = inboxes[peer] != nullptr ? inboxes[peer] + offsets[index] : nullptr;
      }
      sources[rank] = slice.dense.defined() ? slice.dense_for(rank).data : nullptr;
      average_into(slice, rank, sources);
    }
  });
  return exchange;
}

}  // namespace lazyshard
