#include "csrc/transport/factory.h"

#include <c10/util/env.h>

#include "csrc/transport/c10d/c10d_transport.h"
#include "csrc/transport/shm/shm_transport.h"
#include "csrc/transport/tcp/tcp_transport.h"

namespace lazyshard {

TransportFactory::TransportFactory(Mesh& mesh, ShardClient& client) : mesh_(mesh) {
  add(std::make_unique<TcpTransport>(mesh.shard_dim(), client, 0));
}

std::string TransportFactory::resolve(const std::string& option) {
  const std::string variable = c10::utils::get_env("LAZYSHARD_TRANSPORT").value_or("");
  const bool from_variable = option == "auto" && !variable.empty();
  const std::string& name = from_variable ? variable : option;
  TORCH_CHECK_VALUE(
      name == "auto" || (std::ranges::count(kNames, name) > 0 && (from_variable || name[0] != '_')),
      "lazyshard: ", from_variable ? "LAZYSHARD_TRANSPORT" : "transport",
      " must be 'auto', 'c10d' or 'shm', not '", name, "'.");
  return name;
}

std::string TransportFactory::check_device(const std::string& name, c10::Device device) {
  return name == "shm" && !device.is_cpu() ? "transport='shm' serves the CPU only. Use 'c10d'" : "";
}

TransportFactory::Choice TransportFactory::choose(const std::string& name,
                                                  const Homes::Request& request) {
  const bool may_share = name == "auto" || name == "shm";
  const bool is_alone =
      mesh_.shard_dim().size() == 1 && !request.offloaded && (may_share || mesh_.is_replicated());
  std::string error;
  if (!is_alone && may_share && request.device.is_cpu()) {
    if (shm_ == nullptr) {
      shm_ = add(ShmTransport::open(mesh_.shard_dim(), for_reads(), error));
    }
    Homes homes = shm_ != nullptr ? shm_->reserve(request) : Homes(request);
    // Every row must choose alike, since the transport decides the buckets that columns average.
    error = mesh_.first_text(error + homes.error);
    TORCH_CHECK_VALUE(error.empty() || name != "shm",
                      "lazyshard: transport='shm' cannot be used: ", error,
                      ". Use 'c10d' or 'auto'.");
    if (error.empty()) {
      return {shm_, std::move(homes), ""};
    }
  }
  Transport& transport =
      name == "_backend" ? backend_for(request.device) : for_reductions(request.device);
  if (is_alone) {  // Its shards are the whole tensors.
    const at::Tensor memory = allocate_bytes(request.whole_bytes, request.device);
    return {&transport, Homes(request, memory, memory), ""};
  }
  return {&transport, transport.reserve(request), error};
}

Transport& TransportFactory::for_reductions(c10::Device device) {
  return device.is_cpu() ? for_reads() : backend_for(device);
}

Transport& TransportFactory::backend_for(c10::Device device) {
  Transport*& transport = backends_[device];
  if (transport == nullptr) {
    TORCH_CHECK_VALUE(all_.size() + 1 < kMaxTransports, "lazyshard: rank ",
                      mesh_.shard_dim().global_rank(), " has sharded tensors on too many devices. ",
                      "Give each rank one device.");
    Channel& row = mesh_.shard_dim();
    CommunicatorPtr gathers = mesh_.communicator(row, device, "gathers");
    transport = add(std::make_unique<C10dTransport>(row, for_reads(), std::ssize(all_), device,
                                                    std::move(gathers),
                                                    mesh_.communicator(row, device, "reductions")));
  }
  return *transport;
}

Transport* TransportFactory::add(std::unique_ptr<Transport> transport) {
  return transport ? all_.emplace_back(std::move(transport)).get() : nullptr;
}

ReplicaAverager& TransportFactory::averager(c10::Device device) {
  std::unique_ptr<ReplicaAverager>& averager = averagers_[device];
  if (!averager) {
    const Channel& column = mesh_.replicate_dim();
    averager = std::make_unique<ReplicaAverager>(
        device, device.is_cpu() ? mesh_.host_communicator(column)
                                : mesh_.communicator(column, device, "replicas"));
  }
  return *averager;
}

}  // namespace lazyshard
