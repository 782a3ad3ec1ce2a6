#pragma once

#include <c10/util/FunctionRef.h>

#include "csrc/control/exchange.h"
#include "csrc/store/read_request.h"

namespace lazyshard {

// A whole tensor that is to be read into a buffer.
struct ReadTarget {
  StoredShard* shard;
  int64_t offset;         // Where it goes,
  c10::ScalarType dtype;  // and as what.
};

// The reader's side of one-sided reads. It asks the owners' ShardServers for the versions that this
// rank has reached. Any rank may do so alone, from any thread that may use the shards' accessors.
class ShardClient {
 public:
  ShardClient(Channel& channel, ShardStore& store) : channel_(channel), store_(store) {}

  // A hash of all that a request for `targets` would compare, by which ranks can offer to gather
  // them together. Nothing if only a request can say what is wrong.
  std::optional<uint64_t> subject_of(std::span<const ReadTarget> targets);

  // Adds to `exchange` the receipt of each peer's parts, in the host memory that `place` gives.
  void request_parts(std::span<const ReadTarget> targets, Exchange& exchange,
                     c10::function_ref<Span(const ReadTarget&, int peer)> place);

  // The same for some `ranges` of one tensor, end to end from `host`. Returns its requests' count.
  int64_t request_ranges(StoredShard& shard, c10::ArrayRef<ElementRange> ranges, Exchange& exchange,
                         std::byte* host);

  // The whole tensors' norms, from one number for each owner and tensor.
  std::vector<double> norms(StoredShards shards, double order);

  // How many requests either makes for that many tensors.
  int64_t count_requests(size_t tensors) const;

 private:
  ReadRequest make_request(std::span<const ReadTarget> targets);

  Channel& channel_;
  ShardStore& store_;
  std::atomic<int64_t> requests_ = 0;
};

}  // namespace lazyshard
