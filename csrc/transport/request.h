#pragma once

#include "csrc/store/shard_client.h"

namespace lazyshard {

// Any reader's thread, one rank alone. Asks the owners for the targets at their current versions,
// and fills `out` with them. That always works, but it goes through host memory and the channel.
TransferPtr request(Channel& channel, ShardClient& client, std::span<const ReadTarget> targets,
                    const at::Tensor& out);

// The same for some `ranges` of one tensor, end to end in `out`. It adds to the count of
// `requests`.
TransferPtr request_ranges(Channel& channel, ShardClient& client, StoredShard& shard,
                           c10::ArrayRef<ElementRange> ranges, const at::Tensor& out,
                           std::atomic<int64_t>& requests);

}  // namespace lazyshard
