"""Loads the native library, and gives its ops their types. No mode sees a call of one."""

from collections.abc import Callable, Sequence
from typing import Any, TypedDict

import torch
from torch import Tensor

from lazyshard import _compat, _library

_prefix = _library.find_prefix()
_library.load(_prefix)


def library_path() -> str:
    """The native library, for `torch.ops.load_library`."""
    return str(_prefix / _library.LIBRARY)


def cmake_prefix_path() -> str:
    """What to put in `CMAKE_PREFIX_PATH` for `find_package(lazyshard)`."""
    return str(_prefix)


def _op(name: str) -> Callable[..., Any]:
    op = getattr(torch.ops.lazyshard, name).default

    def call(*args: Any, **kwargs: Any) -> Any:
        # Not Unobserved, whose exit is Python code that Ctrl-C could cut short.
        with _compat.no_function_modes(), _compat.no_dispatch_modes():
            return op(*args, **kwargs)

    return call


Tensors = Sequence[Tensor]
Named = dict[str, Tensor]
GroupNames = tuple[str, list[int], str, list[int]]  # Of the row and the column, with their ranks.
Spec = tuple[int, list[str]]  # A dimension, and placements.


class Options(TypedDict):
    transport: str
    max_gathered_bytes: int | None
    strategy: str
    param_dtype: torch.dtype | None
    reduce_dtype: torch.dtype | None
    cpu_offload: bool
    device: torch.device | None
    specs: dict[str, Spec]
    timeout_ms: int | None


def check_options(options: Options, has_replicas: bool) -> str:
    """Returns the strategy's usual name."""
    return str(_op("_check_options")(has_replicas, **options))


def shard_model(
    groups: GroupNames,
    model: int | None,
    parameters: Named,
    keep_dtype: list[int],
    replicas: Named,
    buffers: Named,
    options: Options,
) -> tuple[int, str]:
    """Returns the model's number, and why "auto" did not take its first choice of transport."""
    number, fallback = _op("_shard_model")(
        groups,
        model,
        parameters=[*parameters.values()],
        names=[*parameters],
        keep_dtype=keep_dtype,
        replicas=[*replicas.values()],
        replica_names=[*replicas],
        buffers=[*buffers.values()],
        buffer_names=[*buffers],
        **options,
    )
    return number, fallback


# Setting up: csrc/runtime/setup/.
check_arguments: Callable[[GroupNames, torch.device, str, list[str]], None] = _op(
    "_check_arguments"
)
shard_tensor: Callable[[Tensor, GroupNames, int | None, list[str] | None], Any] = _op(
    "_shard_tensor"
)
needs_regrouping: Callable[[Tensors], bool] = _op("_needs_regrouping")
regroup_native_models: Callable[[], None] = _op("_regroup_native_models")
unshard: Callable[[Tensors], None] = _op("unshard")
register_kernels: Callable[[], None] = _op("_register_kernels")

# Single tensors: csrc/runtime/tensors.h and initialization.h.
is_sharded: Callable[[Tensor], bool] = _op("is_sharded")
full_tensor: Callable[[Tensor], Tensor] = _op("full_tensor")
local_shard: Callable[[Tensor], Tensor] = _op("local_shard")
local_elements: Callable[[Tensor], Tensor] = _op("_local_elements")
assign_data: Callable[[Tensor, Tensor], bool] = _op("_assign_data")
rebind: Callable[[Tensor, Tensor], None] = _op("_rebind")
cast_for_forward: Callable[[Tensors, torch.dtype], list[Tensor]] = _op("cast_for_forward")
make_cast_plain: Callable[[Tensor], None] = _op("_make_cast_plain")
verify: Callable[[Tensors], None] = _op("_verify")
refuse_private: Callable[[Tensors, int, str], None] = _op("_refuse_private")
take_first_values: Callable[[Tensors], None] = _op("_take_first_values")
borrow_buffer: Callable[[Tensor, Tensor], None] = _op("_borrow_buffer")
match_state: Callable[[Tensor, Tensor], bool] = _op("_match_state")
shard_beside: Callable[[Tensor, Tensor], None] = _op("_shard_beside")
hash_of_values: Callable[[Tensors], int | None] = _op("_hash_of_values")
vouch_for_operands: Callable[[int | None], None] = _op("_vouch_for_operands")
note_forward: Callable[[Tensors], None] = _op("_note_forward")
check_initialized: Callable[[Tensor], None] = _op("_check_initialized")
begin_overwrite: Callable[[Tensors, Sequence[float], Tensors], None] = _op("_begin_overwrite")
end_overwrite: Callable[[Tensors, list[bool], bool], list[bool]] = _op("_end_overwrite")

# Saves: csrc/runtime/leases.h.
open_lease: Callable[[Tensor], int] = _op("_open_lease")
take_lease: Callable[[int], Tensor] = _op("_take_lease")
end_lease: Callable[[int], None] = _op("_end_lease")
identify_ranks: Callable[[Tensor], int] = _op("_identify_ranks")
first_text_aside: Callable[[int, int, str], str] = _op("_first_text_aside")
check_for_losses: Callable[[int], None] = _op("_check_for_losses")

# Work that one rank does for all: csrc/runtime/workers.h.
count_workers: Callable[[Tensors, bool], int] = _op("_count_workers")
gather_to_workers: Callable[[Tensors], Tensor | None] = _op("_gather_to_workers")
scatter_from_workers: Callable[[Tensors, Tensor | None], Tensors] = _op("_scatter_from_workers")

# Wrappers: csrc/runtime/reduce/wrappers.h.
set_wrappers: Callable[[Tensors, Tensors], None] = _op("_set_wrappers")
set_grads: Callable[[Tensors, Sequence[Tensor | None]], None] = _op("_set_grads")
attach_forward_cast: Callable[[Tensor, Tensor], None] = _op("_attach_forward_cast")

# Guards, by handle: csrc/runtime/guards/.
hold_summon: Callable[[Tensors, list[str], bool, bool, bool, bool], int] = _op("_hold_summon")
hold_gathered: Callable[[Tensors, bool, bool], int] = _op("_hold_gathered")
enter_guard: Callable[[int], None] = _op("_enter_guard")
leave_summon: Callable[[int, bool], None] = _op("leave_summon_full_params")
leave_gathered: Callable[[int], None] = _op("leave_gathered")

# What all ranks run together: csrc/runtime/scopes.h.
enter_collective: Callable[[], None] = _op("enter_collective")
enter_scope_over: Callable[[Tensors], None] = _op("_enter_scope_over")
enter_step: Callable[
    [Tensors, Tensors, list[int], list[float], Tensors, bool, bool], tuple[bool, list[str]]
] = _op("_enter_step")
note_whole_state: Callable[[Tensors, Tensors, list[int]], None] = _op("_note_whole_state")
leave_collective: Callable[[bool], None] = _op("leave_collective")
suspend_scopes: Callable[[], None] = _op("_suspend_scopes")
resume_scopes: Callable[[bool], None] = _op("_resume_scopes")
find_reach: Callable[[Tensors, Tensors], tuple[bool, bool, bool, bool, list[Tensor]]] = _op(
    "_find_reach"
)
is_alone: Callable[[bool, bool, bool, bool], bool] = _op("_is_alone")
keep_gradients_local: Callable[[Tensors], None] = _op("_keep_gradients_local")
begin_backward: Callable[[Tensors, Tensors, Tensors, bool, bool], None] = _op("_begin_backward")
end_backward: Callable[[bool], None] = _op("_end_backward")
count_open_backwards: Callable[[], int] = _op("_count_open_backwards")
first_text: Callable[[Tensor, str, str], str] = _op("_first_text")
leave: Callable[[bool], bool] = _op("_leave")
fail_at_exit: Callable[[], None] = _op("_fail_at_exit")
watch_for_interrupts: Callable[[bool], None] = _op("_watch_for_interrupts")

# Questions: csrc/runtime/queries.h.
stats: Callable[[Tensors], dict[str, int]] = _op("stats")
units_of: Callable[[Tensors], tuple[list[str], list[str], list[int]]] = _op("_units_of")
local_place: Callable[[Tensor], list[int]] = _op("_local_place")
row_of: Callable[[Tensor], list[int]] = _op("_row_of")
column_of: Callable[[Tensor], list[int]] = _op("_column_of")
name_of: Callable[[Tensor], str] = _op("_name_of")
count_ranks: Callable[[Tensor], int] = _op("_count_ranks")
is_first_rank: Callable[[Tensor], bool] = _op("_is_first_rank")
is_parameter_or_cast: Callable[[Tensor], bool] = _op("_is_parameter_or_cast")
is_private: Callable[[Tensor], bool] = _op("_is_private")
were_reached: Callable[[Tensors], bool] = _op("_were_reached")
line_up: Callable[[Tensors], bool] = _op("_line_up")
fingerprint: Callable[[Tensor], int] = _op("_fingerprint")
key_bits: Callable[[], int] = _op("_key_bits")
parse_remote_device: Callable[[str], tuple[str, str | None, int | None, torch.device | None]] = _op(
    "_parse_remote_device"
)

_kernels = torch.library.Library("lazyshard", "IMPL")


def provide(name: str, kernel: Callable[..., Any]) -> None:
    """Gives the native library a function to call back."""
    _kernels.impl(name, kernel, "CompositeImplicitAutograd")


register_kernels()  # Claims the dispatch key, or says who has.
