#pragma once

// lazyshard for LibTorch programs. docs/native.md has a walk-through.

#include <ATen/core/Tensor.h>
#include <lazyshard/options.h>

#include <exception>
#include <map>
#include <memory>

#define LAZYSHARD_API __attribute__((visibility("default")))

namespace torch::nn {
class Module;
}
namespace torch::optim {
class Optimizer;
}

namespace lazyshard {

// A process group of CPU ranks that meet through `store`.
LAZYSHARD_API Group gloo_group(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size);
// The same for some of the job's ranks, such as a row or a column of a mesh. `rank` is one of them,
// and no other group may use `store`.
LAZYSHARD_API Group gloo_subgroup(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                  const std::vector<int>& ranks);

// Leaves each rank with its share of the module's parameters, in place, starting from rank 0's
// parameters and buffers. Every rank must call it. A null group is a world of one.
LAZYSHARD_API void shard(torch::nn::Module& module, const Group& group,
                         const Options& options = {});

// Makes the module's parameters and gradients plain again.
LAZYSHARD_API void unshard(torch::nn::Module& module);

// A sharded copy of rank 0's `tensor`. Every rank must call it.
LAZYSHARD_API at::Tensor shard_tensor(const at::Tensor& tensor, const Group& group);
LAZYSHARD_API at::Tensor shard_tensor(const at::Tensor& tensor, const Group& group,
                                      const ChunkShardingSpec& spec);

LAZYSHARD_API bool is_sharded(const at::Tensor& tensor);

// This rank's elements of a sharded tensor: flat, in memory order, and not a copy.
LAZYSHARD_API at::Tensor local_shard(const at::Tensor& tensor);

// A plain copy of the whole value, outside autograd. Any rank may call it alone.
LAZYSHARD_API at::Tensor full_tensor(const at::Tensor& tensor);

// What a forward under mixed precision should use in place of a sharded parameter: a cast, by
// default to its `param_dtype`, that takes no memory between the ops that read it. Any other tensor
// is returned as it is.
LAZYSHARD_API at::Tensor cast_for_forward(const at::Tensor& parameter,
                                          std::optional<c10::ScalarType> dtype = std::nullopt);

// The fields of Python's lazyshard.Stats.
LAZYSHARD_API std::map<std::string, int64_t> stats(const torch::nn::Module& module);

// loss.backward(), with the gradients of sharded parameters averaged and sharded. Parameters whose
// data every rank has replaced, as by torch::load, are first sharded again from rank 0's values.
LAZYSHARD_API void backward(const at::Tensor& loss, const at::Tensor& gradient = {},
                            bool retain_graph = false);

// Runs `body`, which must be the same ops on every rank. Pointwise ops on sharded tensors then run
// on the shards and give sharded results.
LAZYSHARD_API void collective(const std::function<void()>& body);

// optimizer.step() inside collective(), which keeps its state sharded.
LAZYSHARD_API void step(torch::optim::Optimizer& optimizer);

namespace detail {

// Ending a guard may involve other ranks, and so may throw. It does not while an exception unwinds.
class LAZYSHARD_API ScopedGuard {
 public:
  ScopedGuard(const ScopedGuard&) = delete;
  ScopedGuard& operator=(const ScopedGuard&) = delete;
  ~ScopedGuard() noexcept(false);  // NOLINT(bugprone-exception-escape)

 protected:
  explicit ScopedGuard(int64_t handle) : handle_(handle) {}

 private:
  int64_t handle_;
  int exceptions_ = std::uncaught_exceptions();
};

}  // namespace detail

// While it lives, the tensors are whole and plain, so that raw pointers and torch::save work. With
// one of torch::optim's optimizers, so is that one's state. If an exception ends it, edits are
// discarded.
class LAZYSHARD_API SummonGuard : public detail::ScopedGuard {
 public:
  explicit SummonGuard(const torch::nn::Module& module, const SummonOptions& options = {});
  SummonGuard(const torch::nn::Module& module, const torch::optim::Optimizer& optimizer,
              const SummonOptions& options = {});
  explicit SummonGuard(const std::vector<at::Tensor>& tensors, const SummonOptions& options = {});
};

// While it lives, the tensors' raw pointers lead to whole scratch copies. Any rank may make one
// alone.
class LAZYSHARD_API GatheredGuard : public detail::ScopedGuard {
 public:
  explicit GatheredGuard(const torch::nn::Module& module);
  explicit GatheredGuard(const std::vector<at::Tensor>& tensors);
};

// While it lives, backward() adds to whole gradients of this rank's own. The next one averages the
// sum.
class LAZYSHARD_API NoSyncGuard : public detail::ScopedGuard {
 public:
  explicit NoSyncGuard(const torch::nn::Module& module);
  explicit NoSyncGuard(const std::vector<at::Tensor>& parameters);
};

// While it lives, this thread autocasts to the module's `param_dtype`, if that has one. Put it
// around the forward.
class LAZYSHARD_API MixedPrecisionGuard : public detail::ScopedGuard {
 public:
  explicit MixedPrecisionGuard(const torch::nn::Module& module);
};

}  // namespace lazyshard
