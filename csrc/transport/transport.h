#pragma once

#include "csrc/control/transfer.h"
#include "csrc/store/shard_client.h"
#include "csrc/transport/gather_layout.h"
#include "csrc/transport/grad_slice.h"
#include "csrc/transport/homes.h"

namespace lazyshard {

// One way to move tensors in bulk among the ranks that split them. factory.cpp chooses among those
// in the folders here, and nothing else names one.
class Transport {
 public:
  struct Traits {
    std::string_view name;     // As users know it.
    int64_t max_bucket_bytes;  // Of one reduce_scatter, counting every rank's range.
    bool shares_homes;         // Peers read the homes without asking.
  };

  // A rank starts a reduction only when fewer than this many of its own are unfinished.
  static constexpr int kReductionsInFlight = 2;

  explicit Transport(Traits traits) : traits(traits) {}
  virtual ~Transport() = default;

  const Traits traits;

  // Collective, in shard(). Memory for the shards of one model.
  virtual Homes reserve(const Homes::Request& request) { return Homes(request); }

  // Any reader's thread, one rank alone. Fills `out` with the targets at their current versions.
  virtual TransferPtr read(std::span<const ReadTarget> targets, const at::Tensor& out) = 0;
  // The same for a unit's members as they were at the last fence, in the place `slot` of the plan.
  // Null if the transport declines, and then the caller reads.
  virtual TransferPtr gather(int /*slot*/, const at::Tensor& /*out*/) { return nullptr; }

  // Collective, in bucket order, one thread at a time. Averages slices that travel as one dtype.
  virtual TransferPtr reduce_scatter(std::vector<GradSlice> bucket) = 0;

  // A fence calls these in turn, and changes homes between the second and the third. drain() gets
  // the most progress() of any rank. The plan lists the units that are likely to be gathered.
  virtual int progress() { return 0; }
  virtual void drain(int /*furthest*/) {}
  virtual void begin_epoch(int64_t /*epoch*/, std::span<const GatherLayout* const> /*plan*/) {}

  // A fence in the middle of a backward keeps the plan, and calls pause() in place of drain().
  // Until resume(), shards that the backward has finished with are written in place.
  virtual void pause(int /*furthest*/) {}
  virtual void resume() {}
};

}  // namespace lazyshard
