#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "timeline.h"

namespace sim {

// Every collective is an all-gather of bytes, from which each rank then works out its own result.
struct Collective {
  JobPtr job;
  std::string signature;  // Its kind and sizes, which every rank must agree on.
  std::vector<Footprint> sent;
  // Given what the ranks sent: for each of `sent`, a CPU tensor of bytes with a row per rank.
  std::function<void(const std::vector<at::Tensor>&)> deliver;
};

// Runs collectives in order on a thread of its own, so that issuing one never waits for a peer.
class Communicator {
 public:
  // As with NCCL, a collective that `spins` never ends once a peer has died. Otherwise it fails.
  Communicator(c10::intrusive_ptr<c10d::Backend> gloo, bool spins);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator();

  c10d::Backend& gloo() const;
  void submit(Collective collective);

  // Ends what is in flight, with its results undefined, and fails whatever is submitted later.
  void abort();
  // Waits for what is in flight, and then does the same.
  void shutdown();

  // destroy_process_group() does not know a split, so whoever made it has to end it.
  void note_split(const std::string& name);
  static void check_that_splits_have_ended();

 private:
  class Worker;

  std::unique_ptr<Worker> worker_;
  std::thread thread_;
};

}  // namespace sim
