"""Everything that lazyshard changes in torch, once, when something is first sharded."""

import functools
import os

from lazyshard._core import tensor
from lazyshard._patches import (
    backward,
    clipping,
    compiled_graphs,
    data_ptr,
    dcp,
    exports,
    graph_cuts,
    graph_pieces,
    low_bit,
    muon,
    new_ops,
    optimizers,
    other_wrappers,
    pipelines,
    plain_types,
    pointer_users,
    process,
    saving,
    tensor_methods,
)
from lazyshard._patches.patch import Patch

_CLIP = "torch.nn.utils.clip_grad"
_DCP = "torch.distributed.checkpoint"
_FSDP = "torch.distributed.fsdp"
_SAFETENSORS = "safetensors.torch"
_SCHEDULES = "torch.distributed.pipelining.schedules"

PATCHES = [
    # Training.
    Patch("torch.autograd.graph", "_engine_run_backward", backward.averaging, ("t_outputs",)),
    Patch("torch.autograd", "_engine_run_backward", backward.averaging, ("t_outputs",)),
    Patch("torch.optim", "Optimizer.profile_hook_step", optimizers.scoping_bodies, ("func",)),
    Patch(_CLIP, "_get_total_norm", clipping.noting_origin, ("tensors", "norm_type")),
    Patch(
        _CLIP, "_clip_grads_with_norm_", clipping.vouching, ("parameters", "max_norm", "total_norm")
    ),
    Patch(_SCHEDULES, "PipelineScheduleSingle.step", pipelines.averaging_once),
    Patch(_SCHEDULES, "PipelineScheduleMulti.step", pipelines.averaging_once),
    Patch(
        "torch.optim._muon",
        "_single_tensor_muon",
        muon.sharing_out,
        ("params", "grads", "muon_momentum_bufs", "lr", "weight_decay", "momentum", "nesterov"),
    ),
    Patch("torchao.optim.adam", "_AdamBase._new_buffer", low_bit.sharding_at_once, ("self", "p")),
    # What bypasses the dispatcher.
    Patch("torch", "Tensor.data_ptr", data_ptr.gathering),
    *(
        Patch("torch", f"Tensor.{name}", functools.partial(tensor_methods.reading, name))
        for name in tensor_methods.REPLACEMENTS
    ),
    Patch(
        "torch._inductor.output_code",
        "CompiledFxGraph.__call__",
        compiled_graphs.gathering_inputs,
        ("self", "inputs"),
    ),
    Patch(
        "torch",
        "_TorchCompileInductorWrapper.__call__",
        lambda compile_graph: graph_cuts.at_units(
            compiled_graphs.without_cuda_graphs(compile_graph)
        ),
        ("self", "model_", "inputs_"),
    ),
    Patch(
        "torch._functorch._aot_autograd.graph_compile",
        "collect_bw_donated_buffer_idxs",
        graph_pieces.donating_nothing,
    ),
    Patch("peft.peft_model", "PeftModel.save_pretrained", pointer_users.with_weights_on_host),
    Patch("peft.tuners.tuners_utils", "BaseTuner._unload_and_optionally_merge", data_ptr.comparing),
    # Files of whole tensors.
    Patch(
        "torch.serialization",
        "_save",
        saving.streaming,
        ("obj", "zip_file", "pickle_module", "pickle_protocol"),
    ),
    Patch(_SAFETENSORS, "_flatten_as_ptr", exports.leaving_unread, ("tensors",)),
    Patch(_SAFETENSORS, "_flatten", exports.leaving_unread, is_of_old_releases=True),
    Patch(_SAFETENSORS, "serialize", exports.reading_all),
    Patch(_SAFETENSORS, "serialize_file", exports.streaming),
    Patch(_SAFETENSORS, "_remove_duplicate_names", exports.on_blanks, ("state_dict",)),
    Patch("accelerate.utils.other", "id_tensor_storage", exports.identifying, ("tensor",)),
    Patch(
        "huggingface_hub.serialization._torch",
        "get_torch_storage_id",
        exports.identifying,
        ("tensor",),
    ),
    Patch(
        "transformers.modeling_utils",
        "remove_tied_weights_from_state_dict",
        exports.untying_blanks,
        ("state_dict", "model"),
    ),
    Patch("transformers.core_model_loading", "WeightConverter.convert", exports.converting_later),
    # What goes by a tensor's exact type.
    *plain_types.patches_for(tensor.ShardedTensor),
    Patch(
        "torch._subclasses.fake_tensor", "_check_for_subclass_arg", plain_types.accepting, ("x",)
    ),
    # Ops that are defined later.
    Patch("torch.library", "Library.impl", new_ops.then_covering),
    Patch("torch._ops", "_get_packet", new_ops.then_covering),
    # torch.distributed.checkpoint.
    Patch(f"{_DCP}.state_dict_saver", "_stateful_to_state_dict", dcp.marking, ("state_dict",)),
    Patch(
        f"{_DCP}.state_dict_saver",
        "_save_state_dict",
        dcp.saving_own_parts,
        ("state_dict", "storage_writer", "process_group", "coordinator_rank", "no_dist"),
    ),
    *(
        Patch(
            f"{_DCP}._async_{kind.lower()}_executor",
            f"_{kind}BasedAsyncCheckpointExecutor.execute_save",
            dcp.copying_own_parts,
        )
        for kind in ("Thread", "Process")
    ),
    Patch(
        f"{_DCP}._state_dict_stager",
        "StateDictStager._offload_tensor",
        dcp.staging_whole,
        ("self", "x", "memo"),
    ),
    Patch(
        f"{_DCP}.state_dict_loader",
        "_load_state_dict",
        dcp.loading_own_parts,
        ("state_dict", "storage_reader"),
    ),
    Patch(f"{_DCP}.state_dict", "_init_optim_state", dcp.in_scope, ("optim",)),
    # Refusals of what would leave gradients wrong.
    Patch(
        "torch.nn.parallel",
        "DistributedDataParallel.__init__",
        functools.partial(other_wrappers.refusing_module, "DistributedDataParallel"),
        ("self", "module"),
    ),
    Patch(
        f"{_FSDP}.fully_sharded_data_parallel",
        "FullyShardedDataParallel.__init__",
        functools.partial(other_wrappers.refusing_module, "FullyShardedDataParallel"),
        ("self", "module"),
    ),
    Patch(
        f"{_FSDP}._fully_shard._fsdp_param_group",
        "FSDPParamGroup.__init__",
        other_wrappers.refusing_group,
        ("self", "params", "modules"),
    ),
]


@functools.cache
def _install_once() -> None:
    for patch in PATCHES:
        patch.install()
    tensor.type_listeners.append(plain_types.install_for)
    tensor_methods.put_first_on_sharded_tensors()
    process.give_callbacks()


def install() -> None:
    _install_once()
    process.shake_hands_at_exit(os.getpid())
