// torch.ops.lazyshard. Ops whose names start with an underscore serve the Python package only.

#include <torch/library.h>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include <unordered_set>

#include "csrc/runtime/pins.h"
#include "csrc/runtime/sections.h"
#include "csrc/runtime/teams.h"
#include "csrc/runtime/tensors.h"
#include "dispatch/registration.h"
#include "ops/entry.h"

namespace lazyshard {
namespace {

using Names = std::vector<std::string>;

// An empty name is a world of one.
Group group_named(const std::string& name) {
  return name.empty() ? Group() : c10d::resolve_process_group(name);
}

std::vector<NamedTensor> zip_names(const Names& names, at::TensorList tensors) {
  TORCH_CHECK_VALUE(names.size() == tensors.size(), "lazyshard: got ", names.size(), " names for ",
                    tensors.size(), " tensors.");
  std::vector<NamedTensor> named;
  for (size_t index = 0; index < names.size(); ++index) {
    named.push_back({names[index], tensors[index]});
  }
  return named;
}

std::tuple<int64_t, std::string> shard_model_op(const Names& names, at::TensorList parameters,
                                                const Names& replica_names, at::TensorList replicas,
                                                const Names& buffer_names, at::TensorList buffers,
                                                const std::string& group,
                                                const std::string& transport,
                                                std::optional<int64_t> max_gathered_bytes,
                                                std::optional<int64_t> timeout_ms,
                                                std::optional<int64_t> model) {
  Options options{transport, max_gathered_bytes, std::nullopt};
  if (timeout_ms) {
    options.timeout = std::chrono::milliseconds(*timeout_ms);
  }
  ShardResult result =
      shard_named({zip_names(names, parameters), zip_names(replica_names, replicas),
                   zip_names(buffer_names, buffers)},
                  group_named(group), options, model);
  return {result.model, std::move(result.fallback)};
}

c10::Dict<std::string, int64_t> stats_op(at::TensorList tensors) {
  std::unordered_set<const Shard*> shards;
  std::unordered_set<const Counters*> models;
  std::unordered_set<Team*> teams;
  int64_t shard_bytes = 0;
  int64_t control_messages = 0;
  for (const at::Tensor& tensor : tensors) {
    const ShardedStorage* storage = ShardedStorage::of(tensor);
    if (storage != nullptr && shards.insert(&storage->shard()).second) {
      shard_bytes +=
          storage->shard().layout.length(Team::of(*storage).rank()) * storage->shard().itemsize;
      if (Team& team = Team::of(*storage); teams.insert(&team).second) {
        control_messages += team.channel().control_messages();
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
  add("received_bytes", &Counters::received_bytes);
  add("requests", &Counters::requests);
  add("reductions", &Counters::reductions);
  return stats;
}

// The pins of one `with lazyshard.gathered(...)`.
struct Pins : torch::CustomClassHolder {
  std::vector<Pin> pins;

  explicit Pins(const std::vector<at::Tensor>& tensors) {
    for (const at::Tensor& tensor : tensors) {
      make_cast_plain(tensor);
      if (ShardedStorage* storage = ShardedStorage::of(tensor)) {
        pins.emplace_back(*storage, /*writable=*/true);
      }
    }
  }
};

void enter_step(at::TensorList parameters, at::TensorList states, at::IntArrayRef owners) {
  enter_scope("optimizer.step()", parameters);
  try {
    for (size_t index = 0; index < states.size(); ++index) {
      match_state(parameters.at(owners.at(index)), states[index]);
    }
  } catch (...) {
    leave_scope(false);
    throw;
  }
}

}  // namespace

// The kernels are catch-alls, so they see their operands as they are, sharded or not.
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
        shard_model_op(names, parameters, {}, {}, {}, {}, group, transport, window, std::nullopt,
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

  m.def("_shard_model", &shard_model_op);
  m.def("_are_seated",
        [](at::TensorList parameters) { return std::ranges::all_of(parameters, is_seated); });
  m.def("_assign_data", [](const at::Tensor& tensor, const at::Tensor& value) {
    sharded_storage(tensor, "assigning to .data");
    assign_data(tensor, value);
  });
  m.def("_make_cast_plain", &make_cast_plain);
  m.def("_enter_step", &enter_step);
  m.def("_suspend_scopes", &suspend_scopes);
  m.def("_resume_scopes", &resume_scopes);
  m.def("_begin_backward", &begin_backward);
  m.def("_end_backward", &end_backward);
  m.def("_register_kernels", &register_kernels);
  m.def("_key_bits",
        [] { return static_cast<int64_t>(c10::DispatchKeySet(kShardedKey).raw_repr()); });
  m.def("_leave", &leave_teams);
  m.class_<Pins>("_Pins")
      .def(torch::init<std::vector<at::Tensor>>())
      .def("release", [](const c10::intrusive_ptr<Pins>& self) { self->pins.clear(); });
}

}  // namespace lazyshard
