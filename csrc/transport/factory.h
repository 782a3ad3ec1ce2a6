#pragma once

#include "csrc/control/mesh.h"
#include "csrc/transport/replica_averager.h"
#include "csrc/transport/transport.h"

namespace lazyshard {

// A context's transports. Each is made on first use, which is collective. The context's lock guards
// it.
class TransportFactory {
 public:
  // What LAZYSHARD_TRANSPORT may say, besides "auto". The last is what accelerators use: on the CPU
  // only tests ask for it, and the option does not take it.
  static constexpr std::array<std::string_view, 3> kNames{"c10d", "shm", "_backend"};

  TransportFactory(Mesh& mesh, ShardClient& client);

  // The name that the option `transport` stands for, after LAZYSHARD_TRANSPORT. Throws a
  // ValueError.
  static std::string resolve(const std::string& option);
  // Why the transport of that name cannot serve `device`; empty if it can.
  static std::string check_device(const std::string& name, c10::Device device);

  struct Choice {
    Transport* transport;
    Homes homes;
    std::string fallback;  // Why "auto" did not take its first choice, if it did not.
  };
  // Collective. The transport for one model, and the memory for its shards.
  Choice choose(const std::string& name, const Homes::Request& request);

  // For a tensor that belongs to no model.
  Transport& for_reads() const { return *all_.front(); }
  Transport& for_reductions(c10::Device device);

  // In the order in which every rank has made them.
  const std::vector<std::unique_ptr<Transport>>& all() const { return all_; }

  // For shards that are stored on `device`. Only if the mesh is replicated.
  ReplicaAverager& averager(c10::Device device);

 private:
  Transport& backend_for(c10::Device device);
  Transport* add(std::unique_ptr<Transport> transport);

  Mesh& mesh_;
  std::vector<std::unique_ptr<Transport>> all_;
  Transport* shm_ = nullptr;
  std::unordered_map<c10::Device, Transport*> backends_;
  std::unordered_map<c10::Device, std::unique_ptr<ReplicaAverager>> averagers_;
};

}  // namespace lazyshard
