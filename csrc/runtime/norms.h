#pragma once

#include <span>

#include "csrc/runtime/shard.h"

// The norms of whole tensors, from the owners' partial ones. On a device they stay there if every
// rank wants them, so that the host need not wait. The caller holds the context's lock.

namespace lazyshard {

struct Runtime;

// Any rank may do this alone.
std::vector<Statistic> read_norms(Runtime& runtime, std::span<Shard* const> shards, double order);

// Collective over the row.
std::vector<Statistic> reduce_norms(Runtime& runtime, StoredShards shards, double order);

}  // namespace lazyshard
