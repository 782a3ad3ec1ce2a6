#include "csrc/transport/scatter.h"

#include <ATen/ops/empty.h>

#include "csrc/control/agreement.h"
#include "csrc/control/exchange.h"
#include "csrc/tensor/geometry.h"

namespace lazyshard {
namespace {

constexpr std::string_view kStarting = "for the first rank's values";

// Rank 0 sends each peer what `parts_for` gives, and the peer receives it into `mine`.
void hand_out(Channel& channel, const std::vector<at::Tensor>& mine,
              c10::function_ref<std::vector<at::Tensor>(int peer)> parts_for) {
  Exchange exchange(channel);
  const auto spans_of = [&](const std::vector<at::Tensor>& tensors) {
    std::vector<Span> spans;
    for (const at::Tensor& tensor : tensors) {
      exchange.keep(tensor);
      spans.push_back(span_of(tensor));
    }
    return spans;
  };
  if (channel.rank() > 0) {
    exchange.receive(0, tags::kSetup, spans_of(mine));
  }
  for (int peer = 1; channel.rank() == 0 && peer < channel.size(); ++peer) {
    exchange.send(peer, tags::kSetup, spans_of(parts_for(peer)));
  }
  channel.await(exchange, kStarting);
}

}  // namespace

std::vector<at::Tensor> scatter_from_first(Mesh& mesh, std::span<const Scattered> tensors) {
  std::vector<at::Tensor> flats;
  for (size_t index = 0; mesh.is_first() && index < tensors.size(); ++index) {
    flats.push_back(flatten_like(tensors[index].dense, tensors[index].dense).cpu());
  }
  const auto parts_for = [&](int rank) {
    std::vector<at::Tensor> parts;
    for (const auto& [dense, layout] : tensors) {
      parts.push_back(flats.empty() ? at::empty({layout.length(rank)}, dense.scalar_type())
                                    : part_of(flats[parts.size()], layout, rank));
    }
    return parts;
  };
  std::vector<at::Tensor> mine = parts_for(mesh.shard_dim().rank());
  if (mesh.replicate_dim().rank() == 0) {
    hand_out(mesh.shard_dim(), mine, parts_for);
  }
  hand_out(mesh.replicate_dim(), mine, [&](int /*peer*/) { return mine; });
  return mine;
}

void fill_from_first(Mesh& mesh, TransportFactory& transports, Transport& transport,
                     std::span<const Scattered> tensors, const std::vector<at::Tensor>& homes) {
  if (homes.empty()) {
    return;
  }
  const c10::Device device = homes.front().device();
  if (device.is_cpu()) {
    const std::vector<at::Tensor> parts = scatter_from_first(mesh, tensors);
    for (size_t index = 0; index < homes.size(); ++index) {
      homes[index].copy_(parts[index]);
    }
    return;
  }
  Channel& row = mesh.shard_dim();
  for (size_t index = 0; mesh.replicate_dim().rank() == 0 && index < homes.size(); ++index) {
    const auto& [dense, layout] = tensors[index];
    at::Tensor flat = mesh.is_first() ? flatten_like(dense, dense) : homes[index].narrow(0, 0, 0);
    if (row.size() > 1 && layout.numel() > 0) {  // An all-gather of what the first rank alone has.
      const c10::ScalarType dtype = dense.scalar_type();
      const at::Tensor whole = allocate_bytes(layout.numel() * size_of(dtype), device);
      const ChunkLayout on_first({layout.numel()}, {1}, {0, {0}}, row.size());
      row.await(*transport.all_gather({{on_first, flat, 0, dtype}}, whole), kStarting);
      flat = whole.view(dtype);
    }
    homes[index].copy_(part_of(flat, layout, row.rank()));
  }
  if (mesh.is_replicated()) {
    const TransferPtr transfer = transports.averager(device).copy_from_first(homes);
    transfer->insist();
    mesh.replicate_dim().await(*transfer, kStarting);
    transports.averager(device).trim();
  }
}

void copy_from_first(Channel& channel, const at::Tensor& tensor) {
  if (channel.size() > 1 && tensor.numel() > 0) {
    const at::Tensor host = tensor.to(at::kCPU, tensor.scalar_type(), false, /*copy=*/true,
                                      at::MemoryFormat::Contiguous);
    broadcast(channel, span_of(host), kStarting);
    if (channel.rank() > 0 && !tensor.cpu().equal(host)) {  // An expanded buffer cannot be written.
      tensor.copy_(host);
    }
  }
}

void copy_from_first(Mesh& mesh, const at::Tensor& tensor) {
  for (Channel* channel : mesh.channels()) {
    copy_from_first(*channel, tensor);
  }
}

}  // namespace lazyshard
