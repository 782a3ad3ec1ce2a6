#include "csrc/transport/peer/probe.h"

#include <ATen/ops/arange.h>

#include "csrc/control/agreement.h"
#include "csrc/transport/peer/arena.h"

namespace lazyshard {
namespace {

constexpr int64_t kProbeBytes = 4096;

std::string exchange_patterns(Channel& channel, PeerDriver& driver, c10::Device device,
                              Signals& signals, Arena& arena, int64_t offset) {
  constexpr std::chrono::seconds kTimeToRead{10};
  const at::Tensor patterns = at::arange(channel.size() * kProbeBytes / 8, at::kLong)
                                  .view(at::kByte)
                                  .view({channel.size(), kProbeBytes});
  const OnSideStream on_side(Side::kPull, device, nullptr);
  at::Tensor read;
  std::string error = first_error(channel, "signal its peers", [&] {
    read = allocate_bytes(patterns.numel(), device).view_as(patterns).zero_();
    arena.own(channel.rank(), offset, kProbeBytes).copy_(patterns[channel.rank()]);
    signals.post(Signals::kWritten);
  });
  if (!error.empty()) {
    return error;
  }
  return first_error(channel, "read its peers' device memory", [&] {
    signals.await(Signals::kWritten, signals.count(Signals::kWritten));
    std::vector<PeerDriver::Copy> copies;
    copies.reserve(channel.size());
    for (int rank = 0; rank < channel.size(); ++rank) {
      copies.push_back({span_of(read[rank]).data, {arena.run_of(rank) + offset, kProbeBytes}});
    }
    driver.copy(device, copies);
    const StreamPoint end = mark_stream(device);
    const auto deadline = std::chrono::steady_clock::now() +
                          std::min<std::chrono::milliseconds>(kTimeToRead, channel.timeout() / 2);
    while (!poll_for_a_tick([&] { return end->query(); })) {
      TORCH_CHECK(std::chrono::steady_clock::now() < deadline, "a signal did not arrive");
    }
    TORCH_CHECK(read.cpu().equal(patterns), "the copies brought other bytes than were written");
  });
}

}  // namespace

// The pattern lies across two segments, as a shard may.
std::string probe(Channel& channel, PeerDriver& driver, c10::Device device, Signals& signals) {
  constexpr int64_t kRoomForTwoSegments = int64_t{1} << 30U;
  const auto arena = std::make_shared<Arena>(driver, device, kRoomForTwoSegments,
                                             std::make_shared<std::atomic<int64_t>>());
  std::string error = arena->grow(channel, std::vector(channel.size(), kProbeBytes));
  const int64_t seam = arena->own_size();
  if (error.empty()) {
    error = arena->grow(channel, std::vector(channel.size(), seam + kProbeBytes));
  }
  if (error.empty()) {
    error = exchange_patterns(channel, driver, device, signals, *arena, seam - kProbeBytes / 2);
  }
  if (!error.empty()) {
    signals.release();
  }
  return error;
}

}  // namespace lazyshard
