#include "csrc/transport/shm/shm_transport.h"

#include <cstring>

#include "csrc/transport/average.h"

namespace lazyshard {

std::unique_ptr<Transport> ShmTransport::open(Channel& channel, Offers& offers,
                                              std::string& error) {
  std::shared_ptr<Signals> signals = Signals::open(channel, at::kCPU, nullptr, error);
  if (!signals) {
    return nullptr;
  }
  const int64_t ranks = channel.size();
  SharedMemory rings = share_memory(channel, ranks * kSlots * ranks * range_of(ranks));
  error = rings.error;
  return rings
             ? std::make_unique<ShmTransport>(channel, offers, std::move(signals), std::move(rings))
             : nullptr;
}

ShmTransport::ShmTransport(Channel& channel, Offers& offers, std::shared_ptr<Signals> signals,
                           SharedMemory rings)
    : OneHostTransport("shm", channel, offers, at::kCPU, std::move(signals)),
      rings_(std::move(rings)) {}

Homes ShmTransport::reserve(const Homes::Request& request) {
  const SharedMemory memory = share_memory(channel_, request.whole_bytes);
  Homes homes(request, memory.writable, memory.readable);
  homes.error = memory.error;
  homes.prefault = [memory] { prefault(span_of(memory.readable), /*for_writing=*/false); };
  return homes;
}

TransferPtr ShmTransport::reduce_scatter(std::vector<GradSlice> slices) {
  return pass_around([&](uint32_t slot) { fill(slot, slices); },
                     [this, slices](uint32_t slot) {
                       sum(slot, slices);
                       return nullptr;
                     });
}

void ShmTransport::fill(uint32_t slot, const std::vector<GradSlice>& slices) const {
  for (const int peer : channel_.peers()) {
    const std::vector<int64_t> offsets = slice_offsets(slices, peer);
    TORCH_INTERNAL_ASSERT(offsets.back() <= range_of(ranks_));
    std::byte* range = span_of(rings_.writable).data + place(slot, rank_, peer);
    for (size_t index = 0; index < slices.size(); ++index) {
      if (slices[index].dense.defined()) {
        copy_bytes(range + offsets[index], slices[index].dense_for(peer), at::kCPU);
      } else {
        std::memset(range + offsets[index], 0, slices[index].bytes_on(peer));
      }
    }
  }
}

void ShmTransport::sum(uint32_t slot, const std::vector<GradSlice>& slices) const {
  const std::vector<int64_t> offsets = slice_offsets(slices, rank_);
  std::vector<const std::byte*> sources(ranks_);
  for (size_t index = 0; index < slices.size(); ++index) {
    const GradSlice& slice = slices[index];
    for (const int peer : channel_.peers()) {
      sources[peer] = span_of(rings_.readable).data + place(slot, peer, rank_) + offsets[index];
    }
    sources[rank_] = slice.dense.defined() ? slice.dense_for(rank_).data : nullptr;
    average_into(slice, rank_, sources);
  }
}

}  // namespace lazyshard
