#include "csrc/transport/transports.h"

#include "csrc/transport/backend_collectives.h"
#include "csrc/transport/shared_collectives.h"

namespace lazyshard {

Collectives& Transports::collectives(c10::Device device, Transport transport) {
  if (device.is_cpu() && transport != Transport::kBackend) {
    return paired_;
  }
  std::unique_ptr<Collectives>& backend = backends_[device];
  if (!backend) {
    BackendPtr gathers = mesh_.communicator(mesh_.within(), device, "gathers");
    backend = std::make_unique<BackendCollectives>(
        device, std::move(gathers), mesh_.communicator(mesh_.within(), device, "reductions"));
  }
  return *backend;
}

Collectives* Transports::shared_collectives(std::string& obstacle) {
  Channel& channel = mesh_.within();
  if (!shared_) {
    SharedMemory memory = share_memory(channel, SharedCollectives::memory_needed(channel.size()));
    obstacle = memory.obstacle;
    if (memory) {
      shared_ = std::make_unique<SharedCollectives>(channel, std::move(memory));
    }
  }
  return shared_.get();
}

ReplicaAverager& Transports::averager(c10::Device device) {
  std::unique_ptr<ReplicaAverager>& averager = averagers_[device];
  if (!averager) {
    Channel& column = mesh_.across();
    averager = std::make_unique<ReplicaAverager>(
        device,
        device.is_cpu() ? column.lend_backend() : mesh_.communicator(column, device, "replicas"));
  }
  return *averager;
}

}  // namespace lazyshard
