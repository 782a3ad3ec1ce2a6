// The ops through which the Python package acts. They are private, so their names start with an
// underscore.

#include <torch/library.h>
#include <bit>

#include "csrc/device/no_dispatch_guard.h"
#include "csrc/process/exit.h"
#include "csrc/process/interrupts.h"
#include "csrc/runtime/guards/gathered.h"
#include "csrc/runtime/guards/summon.h"
#include "csrc/runtime/initialization.h"
#include "csrc/runtime/leases.h"
#include "csrc/runtime/reduce/forward_casts.h"
#include "csrc/runtime/reduce/reach.h"
#include "csrc/runtime/reduce/wrappers.h"
#include "csrc/runtime/registry.h"
#include "csrc/runtime/scopes.h"
#include "csrc/runtime/setup/native_models.h"
#include "csrc/runtime/setup/options.h"
#include "csrc/runtime/setup/sharding.h"
#include "csrc/runtime/tensors.h"
#include "csrc/runtime/workers.h"
#include "csrc/tensor/geometry.h"
#include "csrc/util/hash.h"
#include "dispatch/registration.h"
#include "ops/arguments.h"

namespace lazyshard {
namespace {

void check_options_op(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Arguments arguments(op, *stack);
  stack->emplace_back(check_options(arguments.options(), arguments["has_replicas"].toBool()));
}

void shard_model_op(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Arguments arguments(op, *stack);
  ModelSpec tensors{arguments.named("parameters", "names"),
                    arguments.named("replicas", "replica_names"),
                    arguments.named("buffers", "buffer_names")};
  for (const int64_t index : arguments["keep_dtype"].toIntVector()) {
    tensors.parameters.at(index).keeps_dtype = true;
  }
  register_kernels();
  const ShardResult result =
      shard_model(groups_named(arguments["groups"].to<GroupNames>()), std::move(tensors),
                  arguments.options(), arguments["model"].toOptional<int64_t>());
  torch::jit::push(*stack, result.model, result.fallback);
}

at::Tensor shard_tensor_op(const at::Tensor& tensor, const GroupNames& names,
                           std::optional<int64_t> dim, std::optional<Names> placements) {
  const Groups groups = groups_named(names);
  return shard_alone(groups, tensor, spec_from(dim, std::move(placements), groups));
}

c10::List<bool> end_overwrite_op(at::TensorList tensors, const c10::List<bool>& changed,
                                 bool completed) {
  c10::List<bool> anywhere;
  for (const bool flag : end_overwrite(tensors, changed.vec(), completed)) {
    anywhere.push_back(flag);
  }
  return anywhere;
}

// Calls the package's own kernel for `name`, past any mode. Python takes it away when it exits.
torch::jit::Stack call_package(const char* name, torch::jit::Stack stack) {
  constexpr auto kKey = c10::DispatchKey::CompositeImplicitAutograd;
  const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
  if (op.hasKernelForDispatchKey(kKey)) {
    op.callBoxedForDispatchKey(kKey, stack);
  }
  return stack;
}

Backward::Set set_of(at::TensorList tensors) {
  Backward::Set set;
  std::ranges::transform(tensors, std::inserter(set, set.end()), &at::Tensor::unsafeGetTensorImpl);
  return set;
}

std::tuple<bool, bool, bool, bool, std::vector<at::Tensor>> find_reach_op(at::TensorList roots,
                                                                          at::TensorList local) {
  Summon::refuse_backward();  // Its copies would look like replaced data.
  const auto [averages, may_average, nests, has_local, others] = find_reach(roots, set_of(local));
  return {averages, may_average, nests, has_local, others};
}

void begin_backward_op(at::TensorList roots, at::TensorList local, at::TensorList stepped,
                       bool is_alone, bool is_uneven) {
  const auto wrap = [](const std::vector<at::Tensor>& parameters) {
    call_package("lazyshard::_wrap_gradients", {parameters});
  };
  const auto unwrap = [](const at::Tensor& wrapper, const at::Tensor& grad) {
    return call_package("lazyshard::_unwrap_gradient", {wrapper, grad}).back().toTensor();
  };
  const auto step = [wrap](const std::vector<at::Tensor>& ready) {
    wrap(ready);
    call_package("lazyshard::_step_parameters", {ready});
  };
  begin_backward({roots, set_of(local), set_of(stepped), step, is_alone, is_uneven, unwrap, wrap});
}

// Under torch 2.11, what an op warns of is printed and does not reach Python.
struct KeptWarnings final : c10::WarningHandler {
  void process(const c10::Warning& warning) override { texts.push_back(warning.msg()); }

  std::vector<std::string> texts;
};

// Settings on a device are compared later, as the operands of writes.
std::tuple<bool, std::vector<std::string>> enter_step_op(
    at::TensorList parameters, at::TensorList states, c10::IntArrayRef owners,
    c10::ArrayRef<double> numbers, at::TensorList plain, bool keeps_lockstep, bool has_closure) {
  Step step(parameters, states, owners);
  step.keeps_lockstep = keeps_lockstep;
  step.has_closure = has_closure;
  for (const double number : numbers) {
    step.settings = mix(step.settings, std::bit_cast<uint64_t>(number));
  }
  for (const at::Tensor& tensor : plain) {
    if (tensor.is_cpu() && is_ordinary(tensor) && source_of(tensor) == nullptr) {
      const NoDispatchGuard hidden;
      step.settings = mix(step.settings, fingerprint(as_dense(tensor)));
    }
  }
  KeptWarnings warnings;
  const c10::WarningUtils::WarningHandlerGuard keeping(&warnings);
  const bool in_lockstep = enter_step(std::move(step));
  return {in_lockstep, std::move(warnings.texts)};
}

void watch_for_interrupts_op(bool watch) {
  const InterruptCheck check = [](bool signalled) {
    call_package("lazyshard::_check_interrupt", {signalled});
  };
  set_interrupt_check(watch ? check : nullptr);
}

}  // namespace

// The `+` makes a lambda a function pointer, so that ops of one signature share their templates.
TORCH_LIBRARY_FRAGMENT(lazyshard, m) {
  m.def(c10::str("_check_options(bool has_replicas, *, ", kOptionsSchema, ") -> str").c_str(),
        torch::CppFunction::makeFromBoxedFunction<check_options_op>());
  m.def(
      "_check_arguments",
      +[](const GroupNames& groups, c10::Device device, const std::string& problem,
          const Names& lines) { check_arguments(groups_named(groups), device, problem, lines); });
  m.def(
      c10::str("_shard_model((str, int[], str, int[]) groups, int? model, *, Tensor[] parameters, "
               "str[] names, int[] keep_dtype, Tensor[] replicas, str[] replica_names, "
               "Tensor[] buffers, str[] buffer_names, ",
               kOptionsSchema, ") -> (int, str)")
          .c_str(),
      torch::CppFunction::makeFromBoxedFunction<shard_model_op>());
  m.def("_shard_tensor", &shard_tensor_op);

  m.def("_assign_data", &assign_data);
  m.def("_rebind", &rebind);
  m.def("_make_cast_plain", &make_cast_plain);
  m.def(
      "_local_elements",
      +[](const at::Tensor& tensor) { return local_elements(tensor, /*watched=*/false); });
  m.def("_verify", &verify_all);
  m.def("_refuse_private", &refuse_private);
  m.def("_take_first_values", &take_first_values);
  m.def("_borrow_buffer", &borrow_buffer);
  m.def("_match_state", &match_state);
  m.def("_count_workers", &count_workers);
  m.def("_gather_to_workers", &gather_to_workers);
  m.def("_scatter_from_workers", &scatter_from_workers);
  m.def("_shard_beside", &shard_beside);
  m.def("_attach_forward_cast", &attach_forward_cast);
  m.def("_set_wrappers", &set_wrappers);
  m.def(
      "_set_grads", +[](at::TensorList tensors, const c10::List<std::optional<at::Tensor>>& grads) {
        for (size_t index = 0; index < tensors.size(); ++index) {  // Of any dtype.
          tensors[index].mutable_grad() = grads.get(index).value_or(at::Tensor());
        }
      });
  m.def("_hash_of_values", &hash_of_values);
  m.def("_vouch_for_operands", &vouch_for_operands);
  m.def("_note_forward", &note_forward);
  m.def("_check_initialized", &check_initialized);
  m.def("_begin_overwrite", &begin_overwrite);
  m.def("_end_overwrite", &end_overwrite_op);
  m.def("_open_lease", &open_lease);
  m.def("_take_lease", &take_lease);
  m.def("_end_lease", &end_lease);
  m.def("_identify_ranks", &identify_ranks);
  m.def("_first_text_aside", &first_text_aside_among);
  m.def("_check_for_losses", &check_for_losses);

  m.def(
      "_hold_summon", +[](at::TensorList tensors, const Names& names, bool writeback,
                          bool rank0_only, bool offload_to_cpu, bool with_grads) {
        const SummonOptions options{writeback, rank0_only, offload_to_cpu, with_grads};
        return hold_guard(std::make_unique<Summon>(tensors.vec(), names, options));
      });
  m.def(
      "_hold_gathered", +[](at::TensorList tensors, bool watched, bool writable) {
        return hold_guard(std::make_unique<Gathered>(tensors.vec(), watched, writable));
      });
  m.def("_enter_guard", &enter_guard);

  m.def(
      "_first_text",
      +[](const at::Tensor& tensor, const std::string& topic, const std::string& text) {
        return first_text_at(sharded_storage(tensor, "an agreement").context(), topic, text);
      });
  m.def(
      "_enter_scope_over", +[](at::TensorList tensors) { enter_scope(kLoadTopic, tensors); });
  m.def("_enter_step", &enter_step_op);
  m.def(
      "_note_whole_state",
      +[](at::TensorList parameters, at::TensorList states, c10::IntArrayRef owners) {
        note_whole_state(Step(parameters, states, owners));
      });
  m.def("_suspend_scopes", &suspend_scopes);
  m.def("_resume_scopes", &resume_scopes);
  m.def("_regroup_native_models", &regroup_native_models);
  m.def("_find_reach", &find_reach_op);
  m.def(
      "_is_alone", +[](bool may_average, bool nests, bool has_local, bool has_other_model) {
        return is_alone({false, may_average, nests, has_local}, has_other_model);
      });
  m.def(
      "_keep_gradients_local", +[](at::TensorList parameters) {
        for (const at::Tensor& parameter : parameters) {
          const NoDispatchGuard hidden;
          sharded_storage(parameter, "a pipeline's step");
          keep_gradient_local(parameter, /*is_reached=*/true);
        }
      });
  m.def("_begin_backward", &begin_backward_op);
  m.def("_end_backward", &end_backward);
  m.def("_count_open_backwards", &count_open_backwards);
  m.def("_leave", &leave_contexts);
  m.def(
      "_fail_at_exit", +[] { run_at_exit([](bool failing) { return failing; }); });
  m.def("_register_kernels", &register_kernels);

  // The package gives these their kernels.
  m.def("_unwrap_gradient(Tensor wrapper, Tensor grad) -> Tensor");
  m.def("_wrap_gradients(Tensor[] parameters) -> ()");
  m.def("_step_parameters(Tensor[] parameters) -> ()");
  m.def("_check_interrupt(bool signalled) -> ()");
  m.def("_watch_for_interrupts", &watch_for_interrupts_op);
}

}  // namespace lazyshard
