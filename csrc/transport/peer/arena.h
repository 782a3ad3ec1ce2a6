#pragma once

#include "csrc/control/channel.h"
#include "csrc/device/peer_driver.h"

namespace lazyshard {

// A run of device memory for each rank of one host. A rank writes its own, and has the others'
// mapped for reading. None of it is the allocator's, and it outlasts an owner that dies.
class Arena : public std::enable_shared_from_this<Arena> {
 public:
  using ByteCount = std::shared_ptr<std::atomic<int64_t>>;

  // It starts empty, and each run may grow to `capacity`. `own_bytes` counts this rank's.
  Arena(PeerDriver& driver, c10::Device device, int64_t capacity, ByteCount own_bytes)
      : driver_(driver), device_(device), capacity_(capacity), own_bytes_(std::move(own_bytes)) {}
  ~Arena();
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  // Collective, with the same `sizes` on every rank. Makes each run at least that long, by adding a
  // segment to it. Returns why it could not; the same on every rank.
  std::string grow(Channel& channel, std::span<const int64_t> sizes);

  int64_t own_size() const { return own_size_; }
  std::byte* run_of(int rank) const { return addresses_.data + rank * capacity_; }
  // Part of this rank's own run. It keeps the arena.
  at::Tensor own(int rank, int64_t offset, int64_t size);

 private:
  int create(Span place);

  PeerDriver& driver_;
  const c10::Device device_;
  int64_t capacity_;
  const ByteCount own_bytes_;
  const int fork_depth_ = fork_depth();
  int64_t granularity_ = 1;
  Span addresses_;
  std::vector<int64_t> sizes_;
  std::vector<Span> segments_;
  int64_t own_size_ = 0;
};

}  // namespace lazyshard
