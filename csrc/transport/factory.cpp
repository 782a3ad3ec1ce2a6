#include "csrc/transport/factory.h"

#include <c10/util/env.h>

#include "csrc/transport/c10d/c10d_transport.h"
#include "csrc/transport/peer/peer_transport.h"
#include "csrc/transport/shm/shm_transport.h"
#include "csrc/transport/tcp/tcp_transport.h"
#include "csrc/transport/warm_up.h"

namespace lazyshard {

TransportFactory::TransportFactory(Mesh& mesh) : mesh_(mesh) {
  add(std::make_unique<TcpTransport>(mesh.shard_dim(), mesh.offers()));
}

std::string TransportFactory::resolve(const std::string& option) {
  const std::string variable = c10::utils::get_env("LAZYSHARD_TRANSPORT").value_or("");
  const bool from_variable = option == "auto" && !variable.empty();
  const std::string& name = from_variable ? variable : option;
  TORCH_CHECK_VALUE(
      name == "auto" || name == "peer" ||
          (std::ranges::count(kHostNames, name) > 0 && (from_variable || name[0] != '_')),
      "lazyshard: ", from_variable ? "LAZYSHARD_TRANSPORT" : "transport",
      " must be 'auto', 'c10d', 'shm' or 'peer', not '", name, "'.");
  return name;
}

std::string TransportFactory::check_device(const std::string& name, c10::Device device,
                                           bool offloads) {
  if (name == "peer" && (device.is_cpu() || offloads)) {
    return "transport='peer' serves shards that are on an accelerator only. Use 'auto'";
  }
  return name == "shm" && !device.is_cpu() ? "transport='shm' serves the CPU only. Use 'c10d'" : "";
}

// Every row must choose alike, since the transport decides the buckets that columns average.
Transport* TransportFactory::open_on_one_host(c10::Device device, std::string& error) {
  Transport*& transport = on_one_host_[device];
  if (transport == nullptr) {
    Channel& row = mesh_.shard_dim();
    auto opened = device.is_cpu()
                      ? ShmTransport::open(row, mesh_.offers(), error)
                      : PeerTransport::open(row, mesh_.offers(), device, arena_bytes_, error);
    error = mesh_.first_text(error);
    transport = error.empty() ? add(std::move(opened)) : nullptr;
  }
  return transport;
}

TransportFactory::Choice TransportFactory::choose(const std::string& name,
                                                  const Homes::Request& request) {
  const bool may_share = name == "auto" || name == "shm" || name == "peer";
  const bool has_peers = mesh_.shard_dim().size() > 1;
  const bool is_alone = !has_peers && !request.offloaded && (may_share || mesh_.is_replicated());
  std::string error;
  if (has_peers && may_share && request.offloaded) {
    error = "with cpu_offload each rank would upload whole units, and not only its own shards";
  } else if (has_peers && may_share) {
    if (Transport* transport = open_on_one_host(request.device, error)) {
      Homes homes = transport->reserve(request);
      if (error = mesh_.first_text(homes.error); error.empty()) {
        return {transport, std::move(homes), ""};
      }
    }
    TORCH_CHECK_VALUE(name == "auto", "lazyshard: transport='", name, "' cannot be used: ", error,
                      ". Use 'c10d' or 'auto'.");
  }
  Transport& transport =
      name == "_backend" || !request.device.is_cpu() ? backend_for(request.device) : *all_.front();
  if (is_alone) {  // Its shards are the whole tensors.
    const at::Tensor memory = allocate_bytes(request.whole_bytes, request.device);
    return {&transport, Homes(request, memory, memory), ""};
  }
  return {&transport, transport.reserve(request), error};
}

void TransportFactory::prepare(Transport& transport, const Homes::Request& request,
                               const Transport::Demand& demand) {
  transport.prepare(demand);
  ReplicaAverager* const column =
      mesh_.is_replicated() ? &averager(request.offloaded ? at::kCPU : request.device) : nullptr;
  if (!request.device.is_cpu() && mesh_.size() > 1) {
    warm_up(mesh_.shard_dim(), request.device, transport, request.offloaded ? nullptr : column,
            demand, warm_bytes_[&transport]);
  }
}

Transport* TransportFactory::find(c10::Device device) const {
  if (device.is_cpu()) {
    return all_.front().get();
  }
  for (const auto* transports : {&on_one_host_, &backends_}) {
    if (const auto found = transports->find(device);
        found != transports->end() && found->second != nullptr) {
      return found->second;
    }
  }
  return nullptr;
}

Transport& TransportFactory::for_device(c10::Device device) {
  Transport* const found = find(device);
  return found != nullptr ? *found : backend_for(device);
}

Transport& TransportFactory::backend_for(c10::Device device) {
  Transport*& transport = backends_[device];
  if (transport == nullptr) {
    transport = add(std::make_unique<C10dTransport>(mesh_.offers(), device,
                                                    mesh_.communicator(mesh_.shard_dim(), device)));
  }
  return *transport;
}

Transport* TransportFactory::add(std::unique_ptr<Transport> transport) {
  return all_.emplace_back(std::move(transport)).get();
}

ReplicaAverager& TransportFactory::averager(c10::Device device) {
  std::unique_ptr<ReplicaAverager>& averager = averagers_[device];
  if (!averager) {
    const Channel& column = mesh_.replicate_dim();
    averager = std::make_unique<ReplicaAverager>(
        mesh_.offers(), device,
        device.is_cpu() ? mesh_.host_communicator(column) : mesh_.communicator(column, device));
  }
  return *averager;
}

}  // namespace lazyshard
