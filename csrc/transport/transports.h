#pragma once

#include "csrc/transport/mesh.h"
#include "csrc/transport/paired_collectives.h"
#include "csrc/transport/replica_averager.h"

namespace lazyshard {

enum class Transport {
  kAuto,
  kC10d,
  kShm,
  kBackend,  // What accelerators use. On the CPU only tests ask for it.
};

// A team's ways to move tensors in bulk. Each is made on first use, which is collective.
class Transports {
 public:
  explicit Transports(Mesh& mesh) : mesh_(mesh) {}

  Collectives& collectives(c10::Device device, Transport transport = Transport::kC10d);
  // Null if the ranks cannot share memory, with the reason in `obstacle`.
  Collectives* shared_collectives(std::string& obstacle);
  bool shares_memory() const { return shared_ != nullptr; }
  // For shards that are stored on `device`. Only if the mesh is replicated.
  ReplicaAverager& averager(c10::Device device);

 private:
  Mesh& mesh_;
  PairedCollectives paired_{mesh_.within()};
  std::unique_ptr<Collectives> shared_;
  std::unordered_map<c10::Device, std::unique_ptr<Collectives>> backends_;
  std::unordered_map<c10::Device, std::unique_ptr<ReplicaAverager>> averagers_;
};

}  // namespace lazyshard
