// The public part of torch.ops.lazyshard. The kernels are catch-alls, so they see their operands as
// they are, sharded or not.

#include <lazyshard/lazyshard.h>
#include <torch/library.h>

#include "csrc/runtime/guards/gathered.h"
#include "csrc/runtime/guards/no_sync.h"
#include "csrc/runtime/guards/summon.h"
#include "csrc/runtime/queries.h"
#include "csrc/runtime/scopes.h"
#include "csrc/runtime/setup/native_models.h"
#include "dispatch/registration.h"
#include "ops/arguments.h"

namespace lazyshard {
namespace {

at::Tensor shard_op(const at::Tensor& tensor, const std::string& group, std::optional<int64_t> dim,
                    std::optional<Names> placements) {
  register_kernels();
  const Groups groups(MeshDimension(group_named(group)));
  return shard_alone(groups, tensor, spec_from(dim, std::move(placements), groups));
}

void shard_parameters_op(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Arguments arguments(op, *stack);
  Options options = arguments.options();
  options.replicate_group = group_named(arguments["replicate_group_name"].toStringRef());
  register_kernels();
  shard_natively(group_named(arguments["group_name"].toStringRef()),
                 {arguments.named("parameters", "names")}, options);
}

std::vector<at::Tensor> cast_for_forward_op(at::TensorList parameters,
                                            std::optional<c10::ScalarType> dtype) {
  std::vector<at::Tensor> casts;
  for (const at::Tensor& parameter : parameters) {
    casts.push_back(cast_for_forward(parameter, dtype));
  }
  return casts;
}

int64_t enter_summon_op(at::TensorList tensors, bool writeback, bool rank0_only,
                        bool offload_to_cpu, bool with_grads) {
  return open_guard(std::make_unique<Summon>(
      tensors.vec(), Names(), SummonOptions{writeback, rank0_only, offload_to_cpu, with_grads}));
}

int64_t enter_gathered_op(at::TensorList tensors) {
  return open_guard(std::make_unique<Gathered>(tensors.vec(), /*watched=*/false));
}

int64_t enter_no_sync_op(at::TensorList parameters) {
  return open_guard(std::make_unique<NoSync>(parameters.vec()));
}

c10::Dict<std::string, int64_t> stats_op(at::TensorList tensors) {
  c10::Dict<std::string, int64_t> stats;
  for (const auto& [name, value] : stats_of(tensors)) {
    stats.insert(name, value);
  }
  return stats;
}

}  // namespace

TORCH_LIBRARY(lazyshard, m) {
  m.def("shard(Tensor tensor, str group_name, int? dim=None, str[]? placements=None) -> Tensor",
        &shard_op);
  m.def(c10::str("shard_parameters(Tensor[] parameters, str[] names, str group_name, *, ",
                 kOptionsSchema, ", str replicate_group_name='') -> ()")
            .c_str(),
        torch::CppFunction::makeFromBoxedFunction<shard_parameters_op>());
  m.def("unshard(Tensor[] tensors) -> ()", &unshard_natively);
  m.def("is_sharded(Tensor tensor) -> bool", &is_sharded);
  m.def("local_shard(Tensor tensor) -> Tensor", &local_shard);
  m.def("full_tensor(Tensor tensor) -> Tensor", &full_tensor);
  m.def("cast_for_forward(Tensor[] parameters, ScalarType? dtype=None) -> Tensor[]",
        &cast_for_forward_op);
  m.def("backward(Tensor loss, Tensor? gradient=None, bool retain_graph=False) -> ()",
        [](const at::Tensor& loss, const std::optional<at::Tensor>& gradient, bool retain_graph) {
          backward(loss, gradient.value_or(at::Tensor()), retain_graph);
        });
  m.def("stats(Tensor[] tensors) -> Dict(str, int)", &stats_op);

  m.def(
      "enter_collective() -> ()", +[] { enter_scope(kCollectiveTopic); });
  m.def("leave_collective(bool completed=True) -> ()", &leave_scope);
  m.def(
      "enter_summon_full_params(Tensor[] tensors, *, bool writeback=True, bool rank0_only=False, "
      "bool offload_to_cpu=False, bool with_grads=False) -> int",
      &enter_summon_op);
  m.def("leave_summon_full_params(int handle, bool completed=True) -> ()", &leave_guard);
  m.def("enter_gathered(Tensor[] tensors) -> int", &enter_gathered_op);
  m.def("leave_gathered(int handle, bool completed=True) -> ()", &leave_guard);
  m.def("enter_no_sync(Tensor[] parameters) -> int", &enter_no_sync_op);
  m.def("leave_no_sync(int handle, bool completed=True) -> ()", &leave_guard);
}

}  // namespace lazyshard
