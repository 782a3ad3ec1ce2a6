#include "csrc/transport/peer/probe.h"

#include <ATen/ops/arange.h>

#include "csrc/control/agreement.h"

namespace lazyshard {

std::string probe(Channel& channel, PeerDriver& driver, c10::Device device, Arena& arena,
                  Signals& signals) {
  constexpr std::chrono::seconds kTimeToRead{10};
  const at::Tensor patterns = at::arange(channel.size() * kProbeBytes / 8, at::kLong)
                                  .view(at::kByte)
                                  .view({channel.size(), kProbeBytes});
  const OnSideStream on_side(Side::kPull, device, nullptr);
  at::Tensor read;
  const std::string error = first_error(channel, "signal its peers", [&] {
    read = allocate_bytes(patterns.numel(), device).view_as(patterns).zero_();
    arena.own(channel.rank(), 0, kProbeBytes).copy_(patterns[channel.rank()]);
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
      copies.push_back({span_of(read[rank]).data, {arena.run_of(rank), kProbeBytes}});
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

}  // namespace lazyshard
