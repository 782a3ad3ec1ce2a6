#include "csrc/transport/paired_collectives.h"

#include <cstring>

#include "csrc/transport/average.h"
#include "csrc/transport/exchange.h"

namespace lazyshard {

TransferPtr PairedCollectives::offer(const Parcel& parcel, int slot) {
  auto exchange = std::make_unique<Exchange>(channel_);
  std::vector<Span> chunks;
  for (const Parcel::Member& member : parcel.members) {
    chunks.push_back(span_of(member.sent));
    exchange->keep(member.sent);
  }
  for (const int peer : channel_.peers()) {
    exchange->send(peer, tags::kFirstSlot + slot, chunks, Parts::kPacked);
  }
  return exchange;
}

TransferPtr PairedCollectives::gather(const Parcel& parcel, int slot, const at::Tensor& buffer) {
  auto exchange = std::make_unique<Exchange>(channel_);
  exchange->keep(buffer);
  for (const int peer : channel_.peers()) {
    std::vector<Span> chunks;
    for (const Parcel::Member& member : parcel.members) {
      chunks.push_back(member.chunk_in(buffer, peer));
    }
    exchange->receive(peer, tags::kFirstSlot + slot, chunks, Parts::kScattered);
  }
  for (const Parcel::Member& member : parcel.members) {
    copy_bytes(member.chunk_in(buffer, channel_.rank()).data, span_of(member.sent), at::kCPU);
  }
  return exchange;
}

TransferPtr PairedCollectives::reduce(std::vector<Piece> pieces) {
  const int rank = channel_.rank();
  auto exchange = std::make_unique<Exchange>(channel_);
  const std::vector<int64_t> offsets = piece_offsets(pieces, rank);
  std::vector<std::byte*> inboxes(channel_.size());
  for (const int peer : channel_.peers()) {
    inboxes[peer] = exchange->scratch(offsets.back());
    std::vector<Span> parts;
    for (size_t index = 0; index < pieces.size(); ++index) {
      parts.push_back({inboxes[peer] + offsets[index], pieces[index].bytes_on(rank)});
    }
    exchange->receive(peer, tags::kReduce, parts, Parts::kPacked);
  }

  int64_t zero_bytes = 0;
  for (const Piece& piece : pieces) {
    exchange->keep(piece.dense);
    zero_bytes =
        std::max(zero_bytes, piece.dense.defined() ? 0 : piece.length * size_of(piece.sent_as));
  }
  std::byte* zeros = nullptr;
  if (zero_bytes > 0) {
    zeros = exchange->scratch(zero_bytes);
    std::memset(zeros, 0, zero_bytes);
  }
  for (const int peer : channel_.peers()) {
    std::vector<Span> parts;
    parts.reserve(pieces.size());
    for (const Piece& piece : pieces) {
      parts.push_back(piece.dense.defined() ? piece.dense_for(peer)
                                            : Span{zeros, piece.bytes_on(peer)});
    }
    exchange->send(peer, tags::kReduce, parts, Parts::kScattered);
  }

  exchange->then([pieces = std::move(pieces), offsets, inboxes, rank] {
    std::vector<const std::byte*> sources(inboxes.size());
    for (size_t index = 0; index < pieces.size(); ++index) {
      const Piece& piece = pieces[index];
      for (size_t peer = 0; peer < inboxes.size(); ++peer) {
        sources[peer] = inboxes[peer] != nullptr ? inboxes[peer] + offsets[index] : nullptr;
      }
      sources[rank] = piece.dense.defined() ? piece.dense_for(rank).data : nullptr;
      average_into(piece, rank, sources);
    }
  });
  return exchange;
}

}  // namespace lazyshard
