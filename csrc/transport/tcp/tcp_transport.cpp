#include "csrc/transport/tcp/tcp_transport.h"

#include <cstring>

#include "csrc/control/exchange.h"
#include "csrc/transport/average.h"

namespace lazyshard {

TransferPtr TcpTransport::offer_gather(Proposal proposal, const std::vector<GatherPart>& parts,
                                       const at::Tensor& out) {
  constexpr std::chrono::seconds kPatience{1};
  const auto places_of = [&](int rank) {
    std::vector<Span> places;
    places.reserve(parts.size());
    for (const auto& [layout, mine, offset, dtype] : parts) {
      places.push_back({span_of(out).data + offset + layout.begin(rank) * size_of(dtype),
                        layout.length(rank) * size_of(dtype)});
    }
    return places;
  };
  std::vector<Span> own = places_of(channel_.rank());
  for (size_t index = 0; index < parts.size(); ++index) {  // Its own part is sent from its place.
    if (const GatherPart& part = parts[index]; part.mine.scalar_type() == part.dtype) {
      copy_bytes(own[index].data, span_of(part.mine), at::kCPU);
    } else {
      part.place_in(out, channel_.rank()).copy_(part.mine);
    }
  }
  const Tag tag = tags::of_gather(proposal.subject);
  const auto exchange = std::make_shared<Exchange>(channel_);
  exchange->keep(out);
  for (const int peer : channel_.peers()) {
    exchange->receive(peer, tag, places_of(peer));
  }
  auto send = [this, exchange, tag, own = std::move(own)] {
    for (const int peer : channel_.peers()) {
      exchange->send(peer, tag, own);
    }
    return std::make_unique<Exchange>(std::move(*exchange));
  };
  return offers_.propose(proposal, kPatience, std::nullopt, std::move(send),
                         [exchange] { exchange->cancel(); });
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
    exchange->receive(peer, tags::kReduce, parts);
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
    exchange->send(peer, tags::kReduce, parts);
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
