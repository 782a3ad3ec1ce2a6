// The ops through which the Python package acts. They are private, so their names start with an
// underscore.

#include <torch/library.h>

#include "csrc/runtime/forward_casts.h"
#include "csrc/runtime/pins.h"
#include "csrc/runtime/sections.h"
#include "csrc/runtime/teams.h"
#include "csrc/runtime/tensors.h"
#include "csrc/tensor/filling.h"
#include "csrc/tensor/geometry.h"
#include "csrc/transport/interrupts.h"
#include "dispatch/registration.h"
#include "ops/entry.h"

namespace lazyshard {
namespace {

using Dtype = std::optional<c10::ScalarType>;

// This rank's row, then its column: the group's name and the job's numbers for its ranks.
using Lines = std::tuple<std::string, std::vector<int64_t>, std::string, std::vector<int64_t>>;

Groups groups_named(const Lines& lines) {
  const auto& [row, row_ranks, column, column_ranks] = lines;
  return {group_named(row),
          group_named(column),
          {row_ranks.begin(), row_ranks.end()},
          {column_ranks.begin(), column_ranks.end()}};
}

// The dimension, then the owners. Empty for none.
std::optional<ChunkSpec> spec_from(const std::vector<int64_t>& numbers) {
  if (numbers.empty()) {
    return std::nullopt;
  }
  return ChunkSpec{numbers.front(), {numbers.begin() + 1, numbers.end()}};
}

// `specs` and `keep_dtype` go by the parameters' positions.
std::tuple<int64_t, std::string> shard_model_op(
    const Names& names, at::TensorList parameters, const Names& replica_names,
    at::TensorList replicas, const Names& buffer_names, at::TensorList buffers, const Lines& groups,
    const c10::Dict<int64_t, c10::List<int64_t>>& specs, at::IntArrayRef keep_dtype,
    std::optional<c10::Device> device, Dtype used_as, Dtype reduced_as, bool offload,
    bool keep_gathered, const std::string& transport, std::optional<int64_t> max_gathered_bytes,
    std::optional<int64_t> timeout_ms, std::optional<int64_t> model) {
  Manifest manifest{.parameters = zip_names(names, parameters),
                    .replicas = zip_names(replica_names, replicas),
                    .buffers = zip_names(buffer_names, buffers),
                    .device = device,
                    .reduced_as = reduced_as,
                    .offload = offload,
                    .keep_gathered = keep_gathered};
  for (NamedTensor& named : manifest.parameters) {
    named.used_as = named.tensor.is_floating_point() ? used_as : std::nullopt;
  }
  for (const int64_t index : keep_dtype) {
    manifest.parameters.at(index).used_as.reset();
  }
  for (const auto& entry : specs) {
    manifest.parameters.at(entry.key()).spec = spec_from(entry.value().vec());
  }
  Options options{transport, max_gathered_bytes, std::nullopt};
  if (timeout_ms) {
    options.timeout = std::chrono::milliseconds(*timeout_ms);
  }
  ShardResult result = shard_named(std::move(manifest), groups_named(groups), options, model);
  return {result.model, std::move(result.fallback)};
}

void verify_op(at::TensorList tensors) {
  std::unordered_map<Team*, std::vector<Shard*>> by_team;
  for (const at::Tensor& tensor : tensors) {
    const ShardedStorage& storage = sharded_storage(tensor, "a save");
    by_team[&Team::of(storage)].push_back(&storage.shard());
  }
  for (const auto& [team, shards] : by_team) {
    team->verify(shards);
  }
}

c10::List<bool> end_overwrite_op(at::TensorList tensors, const c10::List<bool>& changed,
                                 bool completed) {
  c10::List<bool> anywhere;
  for (const bool flag : end_overwrite(tensors, changed.vec(), completed)) {
    anywhere.push_back(flag);
  }
  return anywhere;
}

void enter_step_op(at::TensorList parameters, at::TensorList states, at::IntArrayRef owners) {
  enter_step(parameters);
  try {
    for (size_t index = 0; index < states.size(); ++index) {
      match_state(parameters.at(owners.at(index)), states[index]);
    }
  } catch (...) {
    leave_scope(false);
    throw;
  }
}

// Calls the package's own kernel for `name`, past any mode. Python takes it away when it exits.
void call_package(const char* name, c10::IValue argument) {
  constexpr auto kKey = c10::DispatchKey::CompositeImplicitAutograd;
  const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
  if (torch::jit::Stack stack{std::move(argument)}; op.hasKernelForDispatchKey(kKey)) {
    op.callBoxedForDispatchKey(kKey, stack);
  }
}

void begin_backward_op(at::TensorList roots, at::TensorList local, at::TensorList stepped) {
  const auto set_of = [](at::TensorList tensors) {
    Backward::Set set;
    std::ranges::transform(tensors, std::inserter(set, set.end()),
                           &at::Tensor::unsafeGetTensorImpl);
    return set;
  };
  begin_backward({roots, set_of(local), set_of(stepped), [](const std::vector<at::Tensor>& ready) {
                    call_package("lazyshard::_step_parameters", ready);
                  }});
}

std::vector<at::Tensor> cast_all(at::TensorList parameters, c10::ScalarType dtype) {
  std::vector<at::Tensor> casts;
  for (const at::Tensor& parameter : parameters) {
    casts.push_back(is_whole_view(parameter) ? cast_for_forward(parameter, dtype) : parameter);
  }
  return casts;
}

// Collective. The text of the lowest rank that has one, among those that share `tensor`.
std::string first_text_op(const at::Tensor& tensor, const std::string& topic,
                          const std::string& text) {
  Team& team = Team::of(sharded_storage(tensor, "an agreement"));
  const auto held = team.lock();
  team.check_in(topic);
  return team.mesh().first_text(text);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(lazyshard, m) {
  m.def("_check_arguments", [](const Lines& groups, c10::Device device, const std::string& problem,
                               const Names& lines) {
    check_arguments(*team_for(groups_named(groups), device), problem, lines);
  });
  m.def("_shard_model", &shard_model_op);
  m.def("_shard_tensor", [](const at::Tensor& tensor, const Lines& groups,
                            const std::vector<int64_t>& spec, c10::Device device) {
    return shard_alone(*team_for(groups_named(groups), device), tensor, spec_from(spec), device);
  });

  m.def("_assign_data", [](const at::Tensor& tensor, const at::Tensor& value) {
    sharded_storage(tensor, "assigning to .data");
    assign_data(tensor, value);
  });
  m.def("_rebind", &rebind);
  m.def("_lend", &lend);
  m.def("_cast_for_forward", &cast_all);
  m.def("_make_cast_plain", &make_cast_plain);
  m.def("_local_elements",
        [](const at::Tensor& tensor) { return local_elements(tensor, /*watched=*/false); });
  m.def("_verify", &verify_op);
  m.def("_note_forward", [](at::TensorList parameters) {
    for (const at::Tensor& parameter : parameters) {
      if (const ShardedStorage* storage = source_of(parameter)) {
        storage->shard().has_run = !storage->shard().unfilled;
      }
    }
  });
  m.def("_check_filled", &check_filled);
  m.def("_begin_overwrite", &begin_overwrite);
  m.def("_end_overwrite", &end_overwrite_op);
  m.def("_write_from_first", &write_from_first);

  m.def("_first_text", &first_text_op);
  m.def("_enter_scope_over",
        [](at::TensorList tensors) { enter_scope("a load or a similar write", tensors); });
  m.def("_enter_step", &enter_step_op);
  m.def("_suspend_scopes", &suspend_scopes);
  m.def("_resume_scopes", &resume_scopes);
  m.def("_begin_backward", &begin_backward_op);
  m.def("_end_backward", &end_backward);
  m.def("_count_open_rounds", &count_open_rounds);
  m.def("_leave", &leave_teams);

  m.def("_register_kernels", &register_kernels);
  m.def("_count_gathered", [](const at::Tensor& tensor, int64_t bytes) {
    sharded_storage(tensor, "a count").shard().counters->add_gathered(bytes);
  });

  // The package gives these their kernels.
  m.def("_step_parameters(Tensor[] parameters) -> ()");
  m.def("_check_interrupt(bool signalled) -> ()");
  m.def("_watch_for_interrupts", [](bool watch) {
    const InterruptCheck check = [](bool signalled) {
      call_package("lazyshard::_check_interrupt", signalled);
    };
    set_interrupt_check(watch ? check : nullptr);
  });
}

}  // namespace lazyshard
