#pragma once

#include "csrc/runtime/context.h"
#include "csrc/runtime/fences.h"
#include "csrc/runtime/gather/casts.h"
#include "csrc/runtime/gather/pins.h"
#include "csrc/runtime/local_edits.h"
#include "csrc/runtime/private_values.h"
#include "csrc/runtime/reduce/parameters.h"
#include "csrc/runtime/setup/model.h"
#include "csrc/store/shard_server.h"

// Note [Threads and locks]
// These threads run the engine:
//
//   the writer   Whichever thread makes writes, fences and collective calls. One at a time.
//   readers      Any thread that runs an op on a sharded tensor.
//   autograd's   One for each device. During a backward they hand gradients to the reducer, and
//                stand in for the writer, which is waiting for them.
//   service      One for each channel. Answers reads and votes. It may wait for a device.
//   link         One for each channel. Moves bytes, and runs the watchdog and the offers. It waits
//                for no device.
//   launcher     Issues the collectives on a device that all ranks have committed to.
//
// Each piece of state has one owner and one lock. A thread takes locks in this order only:
//
//   1. reducer     BackwardPass::mutex_: the leaves and the Reducer, while autograd runs.
//   2. context     Runtime::lock: Fences, Pins, Prefetcher, Gathers, each GatherCache, Casts,
//                  LocalEdits, Parameters, the models, and each shard's GatherState.
//   3. transport   CacheEntry::polling; the process's turn, then Offers, then its Launcher.
//                  Or WriteOffers.
//   4. store       ShardServer or ReleaseVote, then ShardStore: each shard's data and version.
//                  Or the Downloader, which is held while the device copies.
//   5. control     Channel, Watchdog, Link and each Connection, each held alone; or Teardown,
//                  then a Communicator. None is held over a wait, but for Communicator::ending_,
//                  which only Teardown's own threads take.
//
// The last three threads never take the first two locks, so they serve whatever the program does.
//
// The process-wide tables (contexts, origins, handles, CollectiveOrder) have a lock each, which
// ranks below the context's. CollectiveOrder's, PrivateValues' and each BufferPool's are held
// alone too.
//
// A holder of the first two may need the GIL: for the interrupt check, an early step or a tensor's
// reference count. So nothing waits for them under the GIL. Ops release it, ContextLock does before
// it blocks, and a storage's destructor takes neither lock.

namespace lazyshard {

// The parts of one ShardingContext. Each owns its state, and uses the parts listed before it.
struct Runtime {
  Runtime(const Groups& groups, c10::Device device);
  ~Runtime() { mesh.close(); }

  static Runtime& of(const ShardedStorage& storage) { return storage.context().runtime(); }

  // The context's lock, for the writer and for a reader. They refuse a forked process.
  std::unique_lock<ContextLock> lock_to_write();
  std::unique_lock<ContextLock> lock_to_read();
  bool is_forked() const { return fork_depth_ != fork_depth(); }
  // Throws if a graph is being captured on `device`. `doing` and `what` say what this rank does.
  void refuse_capture(c10::Device device, std::string_view doing, std::string_view what) const;

  // Whether every rank offers `subject` too. The caller holds the lock. See WriteOffers.
  // One that `is_patient` waits as long as a fence would.
  bool agree_on_write(uint64_t subject, bool is_patient = false);
  bool joins_backward();
  // ShardStore::end_write, after which the peers that were ahead get their answers.
  void end_write(StoredShards shards);
  // False once the ranks have agreed that nothing here is left.
  bool is_in_use() { return !store.empty() || !replicas.entries().empty(); }

  ContextLock lock;
  ShardStore store;
  Mesh mesh;
  Channel& channel = mesh.shard_dim();
  Watchdog& watchdog = mesh.watchdog();
  ShardServer server{channel, store};
  ShardClient client{channel, store};
  ReleaseVote release_vote{channel, store};
  TransportFactory transports{mesh};

  Epoch epoch;  // Only `fences` changes it.
  Gathers gathers{lock,       channel, client,
                  transports, epoch,   [this] { return fences.reads_together(); }};
  Prefetcher prefetcher{gathers, mesh.offers(), epoch};
  PrivateValues privates{*this};
  Pins pins{channel, gathers, prefetcher, release_vote, privates};
  Casts casts{*this};
  LocalEdits edits{channel, store};
  Parameters parameters;
  Parameters replicas;  // Those that stay whole.
  std::vector<std::unique_ptr<Model>> models;
  int64_t unit_count = 0;
  Fences fences{*this};

  std::atomic<c10::Device> accelerator{at::kCPU};  // The last one that got a shard, if any.
  std::atomic<bool> wants_gradient_norms = false;  // The program has asked for one, as to clip.

 private:
  void check_process() const;

  const int fork_depth_ = fork_depth();
};

}  // namespace lazyshard
