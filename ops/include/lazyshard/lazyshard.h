#pragma once

// lazyshard for LibTorch programs. docs/native.md has a walk-through.

#include <ATen/core/Tensor.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include <chrono>
#include <memory>
#include <optional>
#include <string>

#define LAZYSHARD_API __attribute__((visibility("default")))

namespace torch::nn {
class Module;
}
namespace torch::optim {
class Optimizer;
}

namespace lazyshard {

using Group = c10::intrusive_ptr<c10d::ProcessGroup>;

struct Options {
  std::string transport = "auto";                    // "auto", "c10d" or "shm".
  std::optional<int64_t> max_gathered_bytes;         // By default, room for the two largest units.
  std::optional<std::chrono::milliseconds> timeout;  // By default, the group's.
};

// A process group of CPU ranks that meet through `store`.
LAZYSHARD_API Group gloo_group(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size);

// Leaves each rank with its share of the module's parameters, in place, starting from rank 0's
// parameters and buffers. Every rank must call it. A null group is a world of one.
LAZYSHARD_API void shard(torch::nn::Module& module, const Group& group,
                         const Options& options = {});

// Makes the module's parameters and gradients plain again.
LAZYSHARD_API void unshard(torch::nn::Module& module);

// A sharded copy of rank 0's `tensor`. Every rank must call it.
LAZYSHARD_API at::Tensor shard_tensor(const at::Tensor& tensor, const Group& group);

LAZYSHARD_API bool is_sharded(const at::Tensor& tensor);

// This rank's elements of a sharded tensor: flat, in memory order, and not a copy.
LAZYSHARD_API at::Tensor local_shard(const at::Tensor& tensor);

// A plain copy of the whole value, outside autograd. Any rank may call it alone.
LAZYSHARD_API at::Tensor full_tensor(const at::Tensor& tensor);

// loss.backward(), with the gradients of sharded parameters averaged and sharded.
LAZYSHARD_API void backward(const at::Tensor& loss, const at::Tensor& gradient = {},
                            bool retain_graph = false);

// Runs `body`, which must be the same ops on every rank. Pointwise ops on sharded tensors then run
// on the shards and give sharded results.
LAZYSHARD_API void collective(const std::function<void()>& body);

// optimizer.step() inside collective(), which keeps its state sharded.
LAZYSHARD_API void step(torch::optim::Optimizer& optimizer);

}  // namespace lazyshard
