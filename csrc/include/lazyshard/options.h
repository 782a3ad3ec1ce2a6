#pragma once

// The arguments of lazyshard::shard and its guards. <lazyshard/lazyshard.h> includes this.

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include <chrono>
#include <optional>
#include <string>
#include <vector>

namespace lazyshard {

using Group = c10::intrusive_ptr<c10d::ProcessGroup>;

// torch.chunk along `dim`, with chunk i at `placements[i]`, such as "rank:1" or "rank:1/cuda:1".
// Those are global ranks.
struct ChunkShardingSpec {
  int64_t dim = 0;
  std::vector<std::string> placements;
};

struct Options {
  std::string transport = "auto";                    // "auto", "c10d", "shm" or "peer".
  std::optional<int64_t> max_gathered_bytes;         // By default, room for the two largest units.
  std::optional<std::chrono::milliseconds> timeout;  // By default, the group's.

  std::string strategy = "full_shard";  // Or "shard_grad_op" or "no_shard".
  // The dtype in which parameters are gathered. MixedPrecisionGuard makes a forward run in it.
  std::optional<c10::ScalarType> param_dtype;
  std::optional<c10::ScalarType> reduce_dtype;  // In which gradients travel. By default, that one.
  bool cpu_offload = false;           // Shards, gradients and the optimizer's step are on the host.
  std::optional<c10::Device> device;  // Where the model goes. One on the meta device needs it.
  // How to split the parameters that these names or globs match. A name beats a glob, and an
  // earlier glob a later one.
  std::vector<std::pair<std::string, ChunkShardingSpec>> specs;
  // For hybrid sharding: the ranks that hold copies of this rank's shards, itself included.
  Group replicate_group;
};

struct SummonOptions {
  bool writeback = true;    // Edits are kept. They are writes, so every rank must make the same.
  bool rank0_only = false;  // Only the first rank gets whole tensors, and its edits go to all.
  bool offload_to_cpu = false;
  bool with_grads = false;
};

}  // namespace lazyshard
