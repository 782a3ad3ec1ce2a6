"""`DistributedDataParallel`."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

from lazyshard._api.model import shard
from lazyshard._ddp import sharding
from lazyshard._ddp.reducer import Logger, Reducer, refuse
from lazyshard._module import gates
from lazyshard._module.precision import MixedPrecision
from lazyshard._patches import backward, table

_Stock = nn.parallel.DistributedDataParallel
_STOCK_ARGUMENTS = inspect.signature(_Stock.__init__)
_SHARD_OPTIONS = inspect.signature(shard).parameters.keys() - _STOCK_ARGUMENTS.parameters.keys()
_DELAY = "delay_all_reduce_named_params", "param_to_hook_all_reduce"
_HOOKS = {
    default_hooks.allreduce_hook: None,
    default_hooks.fp16_compress_hook: torch.float16,
    default_hooks.bf16_compress_hook: torch.bfloat16,
}


def _as_precision(given: Any) -> MixedPrecision:
    if isinstance(given, MixedPrecision):
        return given
    return MixedPrecision(given.param_dtype, given.reduce_dtype, given.buffer_dtype)


class DistributedDataParallel(_Stock):
    """torch's wrapper, with the parameters, gradients and optimizer state sharded.

    It takes torch's arguments, and as further keywords the options of `lazyshard.shard`. The
    module is sharded in place. The arguments that only tune DDP's buckets change nothing.
    """

    shards_its_module = True

    def __init__(self, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        options = {name: kwargs.pop(name) for name in _SHARD_OPTIONS & kwargs.keys()}
        try:
            given = _STOCK_ARGUMENTS.bind(self, module, *args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(
                f"lazyshard: DistributedDataParallel {error}. It takes torch's arguments, and "
                f"{', '.join(sorted(_SHARD_OPTIONS))}."
            ) from None
        if precision := given.pop("mixed_precision", None):
            options["mixed_precision"] = _as_precision(precision)
        if all(given.get(name) is not None for name in _DELAY):  # They are averaged with the rest.
            given |= dict.fromkeys(_DELAY)
        broadcasts = given.get("broadcast_buffers")
        syncs_buffers = (
            given.get("forward_sync_buffers") is not None or broadcasts is None or broadcasts
        )
        table.install()
        self._options, self._is_sharded = options, False
        self._keeps_own_parameters = not given.get("init_sync", True)
        self._keeps_own_buffers = self._keeps_own_parameters or not syncs_buffers
        if options.get("device") is not None:  # torch's checks must find the module there.
            mesh = given.get("device_mesh")
            self._shard(module, given.get("process_group") or (mesh and mesh.get_group()))
        given["init_sync"] = False
        _Stock.__init__(**given)

    def _shard(self, module: nn.Module, group: Any) -> None:
        keeps = self._keeps_own_parameters, self._keeps_own_buffers
        sharding.shard_for_ddp(module, group, self._options, *keeps)
        self._is_sharded = True

    def _ddp_init_helper(self, *_: Any, **__: Any) -> None:
        self._use_python_reducer = False
        self._passing_sync_batchnorm_handle(self.module)
        if self._is_sharded is None:  # It is a copy, perhaps on one rank alone.
            wrapper = weakref.ref(self)
            gates.gate_of(self.module).shard_first = functools.partial(_shard_copy, wrapper)
        elif not self._is_sharded:
            self._shard(self.module, self.process_group)
        self._assign_modules_buffers()
        self.reducer, self.logger = Reducer(gates.gate_of(self.module)), Logger()  # type: ignore[assignment]

    def __getstate__(self) -> dict[str, Any]:
        options = {n: v for n, v in self._options.items() if n not in ("group", "device")}
        return super().__getstate__() | {"_options": options, "_is_sharded": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        table.install()
        # For a pickle of torch's own wrapper.
        blank: dict[str, Any] = {"_options": {}, "_is_sharded": None}
        super().__setstate__(
            blank | state | {"_keeps_own_parameters": True, "_keeps_own_buffers": True}
        )

    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        """Takes torch's `allreduce_hook`, `fp16_compress_hook` and `bf16_compress_hook`."""
        if not callable(hook):
            raise TypeError("Communication hook must be callable.")
        if hook not in _HOOKS:
            name = getattr(hook, "__qualname__", repr(hook))
            known = ", ".join(known.__name__ for known in _HOOKS)
            refuse(f"the communication hook {name}", f"Use one of {known}, or none.")
        group = dist.group.WORLD if state is None else state
        ranks = dist.get_process_group_ranks
        if not isinstance(group, dist.ProcessGroup) or ranks(group) != ranks(self.process_group):
            refuse(
                f"{hook.__name__} over other ranks than the wrapper's", "Pass its process_group."
            )
        if self._comm_hooks:
            raise RuntimeError("register_comm_hook can only be called once.")
        if dtype := _HOOKS[hook]:
            sharding.set_reduce_dtype(self.module, dtype)
        self._comm_hooks.append((hook, state))

    def _register_builtin_comm_hook(self, comm_hook_type: Any) -> None:
        name = f"{comm_hook_type.name.lower()}_hook"
        self.register_comm_hook(self.process_group, getattr(default_hooks, name))

    def _setup_in_backward_optimizers(self) -> None:
        if any(hasattr(p, "_in_backward_optimizers") for p in self.module.parameters()):
            refuse("_apply_optimizer_in_backward", "Use lazyshard.step_in_backward.")

    def _get_ddp_logging_data(self) -> dict[str, Any]:
        names = "broadcast_buffers", "find_unused_parameters", "static_graph"
        data = {name: int(getattr(self, name)) for name in names}
        hooks = {"comm_hook": self._comm_hooks[0][0].__qualname__} if self._comm_hooks else {}
        return (
            data
            | hooks
            | {"rank": self.process_group.rank(), "world_size": self.process_group.size()}
        )

    # What `join` needs.

    def _check_global_requires_backward_grad_sync(self, is_joined_rank: bool) -> bool:
        is_active = not is_joined_rank
        flags = [is_active and self.require_backward_grad_sync, is_active]
        counts = torch.tensor(flags, dtype=torch.float32, device=self.device)
        dist.all_reduce(counts, group=self.process_group)
        syncing, active = counts.tolist()
        gate, size = self.reducer.gate, self.process_group.size()
        gate.is_uneven = active < size
        gate.scale = 1.0 if self._divide_by_initial_world_size else size / active
        return bool(syncing)

    def _match_all_reduce_for_bwd_pass(self) -> None:
        parameters = list(self.module.parameters())
        own = [p.grad for p in parameters]
        for parameter in parameters:
            parameter.grad = None
        self.reducer.prepare_for_backward([])
        backward.shadow()
        for parameter, grad in zip(parameters, own):
            parameter.grad = grad

    def _match_unused_params_allreduce(self) -> None:
        """The backward's own votes have settled that."""

    @torch.no_grad()
    def _sync_final_model(self, is_last_joiner: bool) -> None:
        """Tensor by tensor, so that each is sharded again as soon as it has come."""
        self._authoritative_rank = self._find_common_rank(self._distributed_rank, is_last_joiner)
        gate = self.reducer.gate
        gate.is_uneven, gate.scale = False, 1.0
        for parameter in gate.parameters():
            dist.broadcast(
                parameter.data, group=self.process_group, group_src=self._authoritative_rank
            )
        if self.broadcast_buffers and self.modules_buffers:
            self._default_broadcast_coalesced(authoritative_rank=self._authoritative_rank)


def _shard_copy(reference: weakref.ref[DistributedDataParallel]) -> None:
    if (wrapper := reference()) is not None:
        wrapper._shard(wrapper.module, wrapper.process_group)
