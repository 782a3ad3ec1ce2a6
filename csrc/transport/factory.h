#pragma once

#include "csrc/control/mesh.h"
#include "csrc/transport/replica_averager.h"
#include "csrc/transport/transport.h"

namespace lazyshard {

// A context's transports. Each is made on first use, which is collective. The context's lock guards
// it.
class TransportFactory {
 public:
  // What LAZYSHARD_TRANSPORT may say for the CPU, besides "auto". The last is an accelerator's
  // "c10d": only tests ask for it, and the option does not take it.
  static constexpr std::array<std::string_view, 3> kHostNames{"c10d", "shm", "_backend"};

  explicit TransportFactory(Mesh& mesh);

  // The name that the option `transport` stands for, after LAZYSHARD_TRANSPORT. Throws a
  // ValueError.
  static std::string resolve(const std::string& option);
  // Why the transport of that name cannot serve `device`; empty if it can.
  static std::string check_device(const std::string& name, c10::Device device, bool offloads);

  struct Choice {
    Transport* transport;
    Homes homes;
    std::string fallback;  // Why "auto" did not take its first choice, if it did not.
  };
  // Collective. The transport for one model, and the memory for its shards.
  Choice choose(const std::string& name, const Homes::Request& request);
  // Collective. Gets the chosen one ready, and the columns' too.
  void prepare(Transport& transport, const Homes::Request& request,
               const Transport::Demand& demand);

  // For a tensor that belongs to no model. The first is collective if there is none yet, and the
  // second gives null.
  Transport& for_device(c10::Device device);
  Transport* find(c10::Device device) const;
  // How much device memory they have made outside the allocator.
  int64_t arena_bytes() const { return *arena_bytes_; }

  // In the order in which every rank has made them.
  const std::vector<std::unique_ptr<Transport>>& all() const { return all_; }

  // For shards that are stored on `device`. Only if the mesh is replicated.
  ReplicaAverager& averager(c10::Device device);

 private:
  Transport* open_on_one_host(c10::Device device, std::string& error);
  Transport& backend_for(c10::Device device);
  Transport* add(std::unique_ptr<Transport> transport);

  Mesh& mesh_;
  std::vector<std::unique_ptr<Transport>> all_;
  std::unordered_map<c10::Device, Transport*> on_one_host_;
  std::unordered_map<c10::Device, Transport*> backends_;
  std::unordered_map<const Transport*, int64_t> warm_bytes_;
  const std::shared_ptr<std::atomic<int64_t>> arena_bytes_ =
      std::make_shared<std::atomic<int64_t>>();
  std::unordered_map<c10::Device, std::unique_ptr<ReplicaAverager>> averagers_;
};

}  // namespace lazyshard
