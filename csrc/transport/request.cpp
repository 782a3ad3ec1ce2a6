#include "csrc/transport/request.h"

namespace lazyshard {
namespace {

using Uploads = std::vector<std::pair<at::Tensor, at::Tensor>>;  // To and from.

void upload_at_the_end(Exchange& exchange, Uploads uploads, c10::Device device) {
  if (!device.is_cpu()) {
    exchange.then([uploads = std::move(uploads), device, started = mark_stream(device)] {
      const OnSideStream on_side(Side::kUpload, device, started);
      for (const auto& [to, from] : uploads) {
        to.copy_(from, /*non_blocking=*/true);
      }
      mark_stream(device)->synchronize();
    });
  }
}

}  // namespace

TransferPtr request(Channel& channel, ShardClient& client, std::span<const ReadTarget> targets,
                    const at::Tensor& out) {
  auto exchange = std::make_unique<Exchange>(channel);
  exchange->keep(out);
  // The peers' parts land in place, or for an accelerator on the host first.
  Uploads uploads;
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
  upload_at_the_end(*exchange, std::move(uploads), out.device());
  return exchange;
}

TransferPtr request_ranges(Channel& channel, ShardClient& client, StoredShard& shard,
                           c10::ArrayRef<ElementRange> ranges, const at::Tensor& out,
                           std::atomic<int64_t>& requests) {
  auto exchange = std::make_unique<Exchange>(channel);
  const at::Tensor host = out.is_cpu() ? out : allocate_pinned(span_of(out).size).view(shard.dtype);
  exchange->keep(host);
  requests += client.request_ranges(shard, ranges, *exchange, span_of(host).data);
  Uploads uploads;
  for (int rank = 0; rank < channel.size(); ++rank) {
    const bool is_own = rank == channel.rank();
    for (const auto& [in_shard, place] : shard.layout.parts_of(ranges, rank)) {
      const auto [begin, length] = in_shard;
      if (is_own) {
        (shard.offloaded ? host : out)
            .narrow(0, place, length)
            .copy_(shard.data().narrow(0, begin, length));
      }
      if (!out.is_cpu() && (!is_own || shard.offloaded)) {
        uploads.emplace_back(out.narrow(0, place, length), host.narrow(0, place, length));
      }
    }
  }
  upload_at_the_end(*exchange, std::move(uploads), out.device());
  return exchange;
}

}  // namespace lazyshard
