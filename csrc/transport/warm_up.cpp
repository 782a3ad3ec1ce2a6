#include "csrc/transport/warm_up.h"

#include <ATen/ops/zeros.h>

namespace lazyshard {

void warm_up(Channel& row, c10::Device device, Transport& transport, ReplicaAverager* averager,
             const Transport::Demand& demand, int64_t& warm_bytes) {
  constexpr int64_t kSmallest = 1024;
  constexpr int64_t kLargest = int64_t{64} << 20U;  // Beyond this, the choice no longer changes.
  const int64_t largest = std::min(
      kLargest,
      std::max(demand.unit_bytes, std::min(demand.bucket_bytes, transport.max_bucket_bytes())));
  const c10::ScalarType dtype = demand.reduce_dtype;
  const int64_t size = size_of(dtype);
  const auto await = [&](const TransferPtr& transfer) {
    transfer->insist();
    row.await(*transfer, "for the others to warm up");
  };
  while (warm_bytes < largest) {
    warm_bytes = std::max(kSmallest, 4 * warm_bytes);
    const int64_t length = (warm_bytes - 1) / (2 * size * row.size()) + 1;
    const at::Tensor whole = at::zeros({2 * length * row.size()}, at::device(device).dtype(dtype));
    const at::Tensor mine = at::zeros({2 * length}, whole.options());

    const ChunkLayout half(length * row.size(), row.size());
    const at::Tensor part = mine.narrow(0, 0, length);
    await(transport.all_gather({{half, part, 0, dtype}, {half, part, half.numel() * size, dtype}},
                               whole.view(at::kByte)));
    const int64_t range = std::min(2 * length, transport.max_bucket_bytes() / row.size() / size);
    await(transport.reduce_scatter(
        {{whole, mine, dtype, ChunkLayout(whole.numel(), row.size()), 0, range, false}}));
    if (averager != nullptr) {
      await(averager->average({mine}, dtype));
    }
  }
  transport.trim();
  if (averager != nullptr) {
    averager->trim();
  }
}

}  // namespace lazyshard
