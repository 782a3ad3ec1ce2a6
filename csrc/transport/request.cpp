#include "csrc/transport/request.h"

namespace lazyshard {

TransferPtr request(Channel& channel, ShardClient& client, std::span<const ReadTarget> targets,
                    const at::Tensor& out) {
  auto exchange = std::make_unique<Exchange>(channel);
  exchange->keep(out);
  // The peers' parts land in place, or for an accelerator on the host first.
  std::vector<std::pair<at::Tensor, at::Tensor>> uploads;  // To and from.
  client.request_parts(targets, *exchange, [&](const ReadTarget& target, int peer) {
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
    const Span mine = shard->part_of(span_of(out).data + offset, channel.rank(), dtype);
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

}  // namespace lazyshard
