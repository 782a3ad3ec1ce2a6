#pragma once

#include "csrc/control/offers.h"
#include "csrc/store/shard_client.h"
#include "csrc/transport/gather_layout.h"
#include "csrc/transport/grad_slice.h"

namespace lazyshard {

// One tensor of an all-gather.
struct GatherPart {
  ChunkLayout layout;
  at::Tensor mine;        // This rank's elements, flat.
  int64_t offset;         // Where the whole goes, with room for its padding,
  c10::ScalarType dtype;  // and as what.

  // Where `rank`'s elements land.
  at::Tensor place_in(const at::Tensor& out, int rank) const {
    const int64_t size = size_of(dtype);
    return out.narrow(0, offset + layout.begin(rank) * size, layout.length(rank) * size)
        .view(dtype);
  }
};

// How likely the other ranks are to want the same gather.
enum class Occasion : uint8_t {
  kPlanned,    // They did last time.
  kUnplanned,  // They do if they run the same layers.
  kInStep,     // The same, and the thread that holds the fences does nothing else until it is done.
};

// One way to move tensors in bulk among the ranks that split them. factory.cpp chooses among those
// in the folders here, and nothing else names one. What a transport does not gather is asked of the
// owners; see request.h.
class Transport {
 public:
  struct Traits {
    std::string_view name;  // As users know it.
    bool shares_homes;      // Peers read the homes without asking.
  };
  // What a model is going to move at a time, counting every rank's part.
  struct Demand {
    int64_t unit_bytes;    // Its largest gather.
    int64_t block_bytes;   // The gradients of a typical unit.
    int64_t bucket_bytes;  // What the model alone would make of a bucket.
    c10::ScalarType reduce_dtype;
  };

  // A rank starts a reduction only when fewer than this many of its own are unfinished.
  static constexpr int kReductionsInFlight = 2;
  // How long a gather waits for a rank that says nothing. Its other way is through the host, so
  // this outlasts a slow data loader. A rank that reads alone pays it at most once an epoch.
  static constexpr std::chrono::seconds kPatienceOnDevice{10};

  explicit Transport(Traits traits) : traits(traits) {}
  virtual ~Transport() = default;

  const Traits traits;

  // Collective, in shard(). Memory for the shards of one model, and for moving them.
  virtual Homes reserve(const Homes::Request& request) { return Homes(request); }
  virtual void prepare(const Demand& /*demand*/) {}
  // Frees the buffers that it can make again.
  virtual void trim() {}

  // Any reader's thread, one rank alone. Copies settled members of `unit` from their homes into
  // `out`, perhaps changing a target's dtype to its shard's own. Only for homes that say where the
  // peers' are.
  virtual TransferPtr pull(const GatherLayout& /*unit*/, std::span<ReadTarget> /*targets*/,
                           const at::Tensor& /*out*/) {
    return nullptr;
  }
  // The same for some ranges of one member, end to end in `out`.
  virtual TransferPtr pull_ranges(const GatherLayout::Member& /*member*/,
                                  c10::ArrayRef<ElementRange> /*ranges*/,
                                  const at::Tensor& /*out*/) {
    return nullptr;
  }
  // For a gather that happens only if every rank proposes it. See Note [Offers].
  virtual bool takes_offers(Occasion /*occasion*/) const { return false; }
  virtual TransferPtr offer_gather(Proposal /*proposal*/, const std::vector<GatherPart>& /*parts*/,
                                   const at::Tensor& /*out*/) {
    return nullptr;
  }

  // These are collective, in the same order on every rank, and one thread at a time.
  // For a device's memory, and with no bucket in flight. The host's goes over the channel.
  virtual TransferPtr all_gather(const std::vector<GatherPart>& /*parts*/,
                                 const at::Tensor& /*out*/) {
    TORCH_INTERNAL_ASSERT(false, "a transport for the host has no all-gather");
  }
  // Averages slices that travel as one dtype. The limit counts every rank's range.
  virtual TransferPtr reduce_scatter(std::vector<GradSlice> bucket) = 0;
  virtual int64_t max_bucket_bytes() const = 0;

  // For one that shares its homes. See Note [Reading in place].
  // A fence calls these before and after its vote.
  virtual void end_reads() {}
  virtual void await_readers() {}
  // Before any write on the current stream, and once the homes hold what the next epoch reads.
  virtual void note_writer() {}
  virtual void join_writers() {}
  virtual void publish() {}
  // After the last fence: until no rank's streams need another's.
  virtual void drain() {}
};

}  // namespace lazyshard
