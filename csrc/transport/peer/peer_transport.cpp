#include "csrc/transport/peer/peer_transport.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/sum.h>

#include "csrc/control/agreement.h"
#include "csrc/transport/bucket_packing.h"
#include "csrc/transport/bucket_sizes.h"
#include "csrc/transport/peer/probe.h"
#include "csrc/util/hash.h"

namespace lazyshard {

// An all-gather, a slot at a time. With an `agreement`, it starts only if that is not declined.
class PeerTransport::RingGather final : public Transfer {
 public:
  RingGather(PeerTransport& transport, std::vector<GatherPart> parts, at::Tensor out,
             TransferPtr agreement)
      : transport_(transport),
        parts_(std::move(parts)),
        out_(std::move(out)),
        step_(std::move(agreement)) {}

  bool poll() override {
    while (!step_ || step_->poll()) {
      if (was_declined() || next_ == parts_.size()) {
        return true;
      }
      step_ = start_round();
      step_->insist();
    }
    return false;
  }
  int awaited_rank() const override { return step_ ? step_->awaited_rank() : -1; }
  StreamPoint end() const override { return step_ ? step_->end() : nullptr; }
  bool was_declined() const override { return step_ && step_->was_declined(); }

 private:
  // The same range of every rank's chunk of a part.
  struct Piece {
    GatherPart part;
    int64_t begin;
    int64_t length;
    int64_t offset;  // In the slot.

    int64_t length_on(int rank) const {
      return std::clamp<int64_t>(part.layout.length(rank) - begin, 0, length);
    }
  };

  std::vector<Piece> take_pieces() {
    std::vector<Piece> pieces;
    for (int64_t used = 0; next_ < parts_.size() && used < transport_.slot_bytes_;) {
      const GatherPart& part = parts_[next_];
      const int64_t size = size_of(part.dtype);
      const int64_t length =
          std::min(part.layout.chunk() - begin_, (transport_.slot_bytes_ - used) / size);
      pieces.push_back({part, begin_, length, used});
      used += round_up(length * size, alignment_on(out_.device()));
      if (begin_ += length; begin_ == part.layout.chunk()) {
        begin_ = 0;
        ++next_;
      }
    }
    return pieces;
  }

  TransferPtr start_round() {
    const std::vector<Piece> pieces = take_pieces();
    const auto fill = [&](uint32_t slot) {
      for (const Piece& piece : pieces) {
        if (const int64_t length = piece.length_on(transport_.rank_); length > 0) {
          transport_.own_slot(slot)
              .narrow(0, piece.offset, length * size_of(piece.part.dtype))
              .view(piece.part.dtype)
              .copy_(piece.part.mine.narrow(0, piece.begin, length));
        }
      }
    };
    const auto collect = [&transport = transport_, pieces, out = out_,
                          origin = current_stream(out_.device())](uint32_t slot) {
      std::vector<PeerDriver::Copy> copies;
      for (const int rank : transport.reading_order()) {
        for (const Piece& piece : pieces) {
          const auto& [layout, mine, offset, dtype] = piece.part;
          if (const int64_t size = piece.length_on(rank) * size_of(dtype); size > 0) {
            copies.push_back(
                {span_of(out).data + offset + (layout.begin(rank) + piece.begin) * size_of(dtype),
                 {transport.slot_of(rank, slot) + piece.offset, size}});
          }
        }
      }
      transport.driver_.copy(out.device(), copies);
      return std::make_unique<DeviceTransfer>(origin, mark_stream(out.device()));
    };
    return transport_.pass_around(fill, collect);
  }

  PeerTransport& transport_;
  const std::vector<GatherPart> parts_;
  const at::Tensor out_;
  TransferPtr step_;
  size_t next_ = 0;
  int64_t begin_ = 0;
};

std::unique_ptr<Transport> PeerTransport::open(Channel& channel, Offers& offers, c10::Device device,
                                               const Arena::ByteCount& arena_bytes,
                                               std::string& error) {
  PeerDriver* const driver = find_peer_driver(device);
  error =
      first_text(channel, driver != nullptr ? ""
                                            : c10::str("the build of rank ", channel.global_rank(),
                                                       " cannot share the memory of ", device));
  const auto signals = error.empty() ? Signals::open(channel, device, driver, error) : nullptr;
  if (error = signals ? probe(channel, *driver, device, *signals) : error; !error.empty()) {
    return nullptr;
  }
  auto transport =
      std::make_unique<PeerTransport>(channel, offers, device, *driver, signals, arena_bytes);
  error = transport->make_rings(channel.size() * kSmallestRange);
  return error.empty() ? std::move(transport) : nullptr;
}

PeerTransport::PeerTransport(Channel& channel, Offers& offers, c10::Device device,
                             PeerDriver& driver, std::shared_ptr<Signals> signals,
                             Arena::ByteCount arena_bytes)
    : OneHostTransport("peer", channel, offers, device, std::move(signals)),
      driver_(driver),
      arena_bytes_(std::move(arena_bytes)),
      rows_(Side::kRing, device),
      sums_(Side::kRing, device) {}

std::string PeerTransport::make_rings(int64_t bucket_bytes) {
  const int64_t padding = alignment_on(device_);  // What bucket_width() may add to a row.
  const int64_t slot_bytes = round_up(bucket_bytes + ranks_ * padding, padding);
  auto rings = std::make_shared<Arena>(driver_, device_, kSlots * slot_bytes, arena_bytes_);
  std::string error = rings->grow(channel_, std::vector(ranks_, kSlots * slot_bytes));
  if (error.empty()) {
    rings_ = std::move(rings);
    bucket_bytes_ = bucket_bytes;
    slot_bytes_ = slot_bytes;
  }
  return error;
}

void PeerTransport::check_growth(const std::string& error) const {
  TORCH_CHECK(error.empty(), "lazyshard: ", error,
              ". Free some of the device's memory, or pass transport='c10d'.");
}

void PeerTransport::prepare(const Demand& demand) {
  const int64_t wish = std::min(demand.bucket_bytes, ring_bucket_bytes(demand.block_bytes, ranks_));
  if (wish > bucket_bytes_) {
    check_growth(make_rings(wish));
  }
}

void PeerTransport::trim() {
  rows_.release();
  sums_.release();
}

// The arena grows a unit at a time, as the whole parameters are freed.
Homes PeerTransport::reserve(const Homes::Request& request) {
  const auto arena =
      std::make_shared<Arena>(driver_, device_, 2 * request.whole_bytes, arena_bytes_);
  return {request, [this, arena, ends = std::vector<int64_t>(ranks_)](auto members) mutable {
            return place(members, *arena, ends);
          }};
}

// `ends` says how much of each rank's run is taken.
Homes::OfUnit PeerTransport::place(std::span<const Homes::Member> members, Arena& arena,
                                   std::vector<int64_t>& ends) {
  const auto take = [&](const ChunkLayout& layout, c10::ScalarType dtype) {
    std::vector<int64_t> offsets = ends;
    for (int rank = 0; rank < ranks_; ++rank) {
      ends[rank] += round_up(layout.padded_length(rank) * size_of(dtype), alignment_on(device_));
    }
    return offsets;
  };
  std::vector<std::array<std::vector<int64_t>, 2>> places;  // Of each chunk, and of its cast.
  for (const auto& [layout, dtype, gather_dtype] : members) {
    places.push_back({take(*layout, dtype), gather_dtype != dtype ? take(*layout, gather_dtype)
                                                                  : std::vector<int64_t>()});
  }
  check_growth(arena.grow(channel_, ends));

  Homes::OfUnit unit;
  for (const Homes::Member& member : members) {
    const auto find = [&](const std::vector<int64_t>& offsets, c10::ScalarType dtype,
                          std::vector<std::byte*>& addresses) {
      for (int rank = 0; rank < ranks_; ++rank) {
        addresses.push_back(arena.run_of(rank) + offsets[rank]);
      }
      const int64_t size = member.layout->padded_length(rank_) * size_of(dtype);
      return arena.own(rank_, offsets[rank_], size).view(dtype);
    };
    const auto& [chunks, casts] = places[unit.homes.size()];
    Home& home = unit.homes.emplace_back();
    home.chunk = find(chunks, member.dtype, home.chunks);
    if (!casts.empty()) {
      home.cast = find(casts, member.gather_dtype, home.casts);
    }
  }
  return unit;
}

std::vector<int> PeerTransport::reading_order() const {
  std::vector<int> ranks = channel_.peers();
  ranks.push_back(rank_);
  return ranks;
}

at::Tensor PeerTransport::own_slot(uint32_t slot) const {
  return rings_->own(rank_, slot * slot_bytes_, slot_bytes_);
}

std::byte* PeerTransport::slot_of(int rank, uint32_t slot) const {
  return rings_->run_of(rank) + slot * slot_bytes_;
}

TransferPtr PeerTransport::pull(const GatherLayout& unit, std::span<ReadTarget> targets,
                                const at::Tensor& out) {
  std::vector<const std::vector<std::byte*>*> sources;
  auto member = unit.members.begin();
  for (ReadTarget& target : targets) {  // They are in the members' order.
    member =
        std::ranges::find(member, unit.members.end(), target.shard, &GatherLayout::Member::shard);
    const bool is_cast = member->home.cast.defined() && target.dtype == member->gather_dtype;
    target.dtype = is_cast ? target.dtype : target.shard->dtype;
    sources.push_back(is_cast ? &member->home.casts : &member->home.chunks);
  }
  std::vector<PeerDriver::Copy> copies;
  for (const int rank : reading_order()) {
    for (size_t index = 0; index < targets.size(); ++index) {
      const auto& [shard, offset, dtype] = targets[index];
      if (const Span to = shard->part_of(span_of(out).data + offset, rank, dtype); to.size > 0) {
        copies.push_back({to.data, {(*sources[index])[rank], to.size}});
      }
    }
  }
  return copy_from_homes(copies);
}

TransferPtr PeerTransport::pull_ranges(const GatherLayout::Member& member,
                                       c10::ArrayRef<ElementRange> ranges, const at::Tensor& out) {
  const int64_t size = member.shard->itemsize();
  std::vector<PeerDriver::Copy> copies;
  for (const int rank : reading_order()) {
    for (const auto& [in_shard, place] : member.shard->layout.parts_of(ranges, rank)) {
      copies.push_back(
          {span_of(out).data + place * size,
           {member.home.chunks[rank] + in_shard.begin * size, in_shard.length * size}});
    }
  }
  return copy_from_homes(copies);
}

TransferPtr PeerTransport::copy_from_homes(const std::vector<PeerDriver::Copy>& copies) {
  const std::optional<c10::Stream> origin = current_stream(device_);
  const OnSideStream on_side(Side::kPull, device_, mark_stream(device_));
  await_writers();
  driver_.copy(device_, copies);
  return std::make_unique<DeviceTransfer>(origin, mark_stream(device_));
}

TransferPtr PeerTransport::offer_gather(Proposal proposal, const std::vector<GatherPart>& parts,
                                        const at::Tensor& out) {
  // A rank at another position could fill its slot behind a collective that this one has not begun.
  proposal.subject = mix(mix(proposal.subject, count_rounds()), offers_.position());
  TransferPtr agreement =
      offers_.propose(proposal, kPatienceOnDevice, std::nullopt, [] { return nullptr; });
  return agreement ? std::make_unique<RingGather>(*this, parts, out, std::move(agreement))
                   : nullptr;
}

TransferPtr PeerTransport::all_gather(const std::vector<GatherPart>& parts, const at::Tensor& out) {
  return std::make_unique<RingGather>(*this, parts, out, nullptr);
}

TransferPtr PeerTransport::reduce_scatter(std::vector<GradSlice> slices) {
  const c10::ScalarType dtype = slices.front().sent_as;
  const c10::ScalarType wide = at::toOpMathType(dtype);
  const int64_t width = bucket_width(slices);
  const int64_t row_bytes = width * size_of(dtype);
  const auto as_rows = [&](const at::Tensor& bytes) {
    return bytes.narrow(0, 0, ranks_ * row_bytes).view(dtype).view({ranks_, width});
  };
  const at::Tensor rows = as_rows(rows_.take(ranks_ * row_bytes));
  const at::Tensor sums = sums_.take(width * size_of(wide)).view(wide);

  std::vector<GradSlice> results = slices;
  for (GradSlice& result : results) {
    result.dense.reset();
  }
  const auto collect = [this, results, rows, sums = sums, row_bytes, wide,
                        origin = current_stream(device_)](uint32_t slot) mutable {
    std::vector<PeerDriver::Copy> copies;
    for (const int rank : reading_order()) {
      copies.push_back({span_of(rows).data + rank * row_bytes,
                        {slot_of(rank, slot) + rank_ * row_bytes, row_bytes}});
    }
    driver_.copy(device_, copies);
    at::sum_out(sums, rows, 0, /*keepdim=*/false, wide);
    return unpack(results, sums.div_(ranks_), rank_, origin, landings_);
  };
  return pass_around([&](uint32_t slot) { pack(slices, as_rows(own_slot(slot)), 1); }, collect);
}

}  // namespace lazyshard
