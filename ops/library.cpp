// The public part of torch.ops.lazyshard. The kernels are catch-alls, so they see their operands as
// they are, sharded or not.

#include <torch/library.h>

#include <unordered_set>

#include "csrc/runtime/sections.h"
#include "csrc/runtime/tensors.h"
#include "ops/entry.h"

namespace lazyshard {
namespace {

c10::Dict<std::string, int64_t> stats_op(at::TensorList tensors) {
  std::unordered_set<const Shard*> shards;
  std::unordered_set<const Counters*> models;
  std::unordered_set<Team*> teams;
  int64_t shard_bytes = 0;
  int64_t control_messages = 0;
  for (const at::Tensor& tensor : tensors) {
    const ShardedStorage* storage = source_of(tensor);
    if (storage != nullptr && shards.insert(&storage->shard()).second) {
      Team& team = Team::of(*storage);
      shard_bytes += storage->shard().layout.length(team.rank()) * storage->shard().itemsize;
      if (teams.insert(&team).second) {
        control_messages +=
            team.channel().control_messages() + team.mesh().across().control_messages();
      }
      models.insert(storage->shard().counters.get());
    }
  }
  c10::Dict<std::string, int64_t> stats;
  stats.insert("shard_bytes", shard_bytes);
  stats.insert("control_messages", control_messages);
  const auto add = [&](const char* name, const std::atomic<int64_t> Counters::*counter) {
    int64_t sum = 0;
    for (const Counters* model : models) {
      sum += model->*counter;
    }
    stats.insert(name, sum);
  };
  add("window_bytes", &Counters::window_bytes);
  add("gathered_bytes", &Counters::gathered_bytes);
  add("peak_gathered_bytes", &Counters::peak_gathered_bytes);
  add("gathers", &Counters::gathers);
  add("planned_gathers", &Counters::planned_gathers);
  add("prefetched_gathers", &Counters::prefetched_gathers);
  add("gather_wait_ns", &Counters::gather_wait_ns);
  add("reduction_wait_ns", &Counters::reduction_wait_ns);
  add("received_bytes", &Counters::received_bytes);
  add("requests", &Counters::requests);
  add("reductions", &Counters::reductions);
  return stats;
}

}  // namespace

TORCH_LIBRARY(lazyshard, m) {
  m.def("shard(Tensor tensor, str group_name) -> Tensor",
        [](const at::Tensor& tensor, const std::string& group) {
          return shard_tensor(tensor, group_named(group));
        });
  m.def(
      "shard_parameters(Tensor[] parameters, str[] names, str group_name, *, str transport='auto', "
      "int? max_gathered_bytes=None) -> ()",
      [](at::TensorList parameters, const Names& names, const std::string& group,
         const std::string& transport, std::optional<int64_t> window) {
        shard_named({zip_names(names, parameters)}, {group_named(group)}, {transport, window},
                    std::nullopt);
      });
  m.def("unshard(Tensor[] tensors) -> ()",
        [](at::TensorList tensors) { std::ranges::for_each(tensors, unshard_in_place); });
  m.def("is_sharded(Tensor tensor) -> bool", &is_sharded);
  m.def("local_shard(Tensor tensor) -> Tensor", &local_shard);
  m.def("full_tensor(Tensor tensor) -> Tensor", &full_tensor);
  m.def("backward(Tensor loss, Tensor? gradient=None, bool retain_graph=False) -> ()",
        [](const at::Tensor& loss, const std::optional<at::Tensor>& gradient, bool retain_graph) {
          backward(loss, gradient.value_or(at::Tensor()), retain_graph);
        });
  m.def("enter_collective() -> ()", [] { enter_scope("lazyshard.collective()"); });
  m.def("leave_collective(bool completed=True) -> ()", &leave_scope);
  m.def("stats(Tensor[] tensors) -> Dict(str, int)", &stats_op);
}

}  // namespace lazyshard
