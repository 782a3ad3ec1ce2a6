#include "csrc/transport/shm/shm_transport.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <cstring>

#include "csrc/transport/average.h"

namespace lazyshard {
namespace {

constexpr int64_t kCounterStride = 4096;
constexpr int64_t kRangeBytes = int64_t{2} << 20U;  // What one rank sends one peer at most.

// A rank starts reduction k once it has finished k - 2, so every peer has started k - 2, and has
// therefore finished k - 4. A ring of four needs no other sign that a slot is free.
constexpr uint32_t kRingSlots = 2 * Transport::kReductionsInFlight;

void futex(std::atomic<uint32_t>& word, int operation, uint32_t value, const timespec* timeout) {
  syscall(SYS_futex, &word, operation, value, timeout, nullptr, 0);
}

}  // namespace

class ShmTransport::Reduction : public Transfer {
 public:
  Reduction(const ShmTransport& ring, uint32_t number, std::vector<GradSlice> slices)
      : ring_(ring), number_(number), slices_(std::move(slices)) {}

  bool poll() override {
    for (; arrived_ < ring_.ranks_; ++arrived_) {
      if (!wait_for(ring_.filled(arrived_))) {
        return false;
      }
    }
    const int rank = ring_.rank_;
    const std::vector<int64_t> offsets = slice_offsets(slices_, rank);
    std::vector<const std::byte*> sources(ring_.ranks_);
    for (size_t index = 0; index < slices_.size(); ++index) {
      const GradSlice& slice = slices_[index];
      for (int peer = 0; peer < ring_.ranks_; ++peer) {
        sources[peer] = span_of(ring_.memory_.readable).data + ring_.place(number_, peer, rank) +
                        offsets[index];
      }
      sources[rank] = slice.dense.defined() ? slice.dense_for(rank).data : nullptr;
      average_into(slice, rank, sources);
    }
    slices_.clear();
    return true;
  }

  int awaited_rank() const override { return arrived_ < ring_.ranks_ ? arrived_ : -1; }

 private:
  // Sleeps in the kernel: there may be more ranks than cores.
  bool wait_for(std::atomic<uint32_t>& filled) const {
    const auto reached = [&](uint32_t count) { return static_cast<int32_t>(count - number_) > 0; };
    if (const uint32_t count = filled; !reached(count)) {
      constexpr timespec kTimeout{0, std::chrono::nanoseconds(kTick).count()};
      futex(filled, FUTEX_WAIT, count, &kTimeout);
    }
    return reached(filled);
  }

  const ShmTransport& ring_;
  const uint32_t number_;
  std::vector<GradSlice> slices_;
  int arrived_ = 0;
};

std::unique_ptr<Transport> ShmTransport::open(Channel& channel, Transport& reads,
                                              std::string& error) {
  const int ranks = channel.size();
  SharedMemory ring =
      share_memory(channel, ranks * (kCounterStride + kRangeBytes * kRingSlots * ranks));
  error = ring.error;
  return ring ? std::make_unique<ShmTransport>(channel, reads, std::move(ring)) : nullptr;
}

ShmTransport::ShmTransport(Channel& channel, Transport& reads, SharedMemory ring)
    : Transport({"shm", kRangeBytes * channel.size(), true}),
      channel_(channel),
      reads_(reads),
      rank_(channel.rank()),
      ranks_(channel.size()),
      memory_(std::move(ring)) {}

Homes ShmTransport::reserve(const Homes::Request& request) {
  const SharedMemory memory = share_memory(channel_, request.whole_bytes);
  Homes homes(request, memory.writable, memory.readable);
  homes.error = memory.error;
  homes.prefault = [memory] { memory.populate(); };
  return homes;
}

std::atomic<uint32_t>& ShmTransport::filled(int rank) const {
  return *reinterpret_cast<std::atomic<uint32_t>*>(span_of(memory_.writable).data +
                                                   rank * kCounterStride);
}

int64_t ShmTransport::place(uint32_t reduction, int from, int to) const {
  const int64_t slot = int64_t{from} * kRingSlots + reduction % kRingSlots;
  return ranks_ * kCounterStride + (slot * ranks_ + to) * kRangeBytes;
}

TransferPtr ShmTransport::reduce_scatter(std::vector<GradSlice> slices) {
  const uint32_t number = started_++;
  for (int peer = 0; peer < ranks_; ++peer) {
    if (peer == rank_) {
      continue;
    }
    const std::vector<int64_t> offsets = slice_offsets(slices, peer);
    TORCH_INTERNAL_ASSERT(offsets.back() <= kRangeBytes);
    std::byte* range = span_of(memory_.writable).data + place(number, rank_, peer);
    for (size_t index = 0; index < slices.size(); ++index) {
      if (slices[index].dense.defined()) {
        copy_bytes(range + offsets[index], slices[index].dense_for(peer), at::kCPU);
      } else {
        std::memset(range + offsets[index], 0, slices[index].bytes_on(peer));
      }
    }
  }
  filled(rank_) = started_;
  futex(filled(rank_), FUTEX_WAKE, INT_MAX, nullptr);
  return std::make_unique<Reduction>(*this, number, std::move(slices));
}

}  // namespace lazyshard
