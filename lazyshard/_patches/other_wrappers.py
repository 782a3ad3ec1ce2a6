"""Refuses to let DDP or FSDP share a model with lazyshard: both would reduce its gradients."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from lazyshard._core.wrappers import holds_shards
from lazyshard._patches.patch import Function


def _check_not_sharded(wrapper: str, parameters: Iterable[tuple[str, torch.Tensor]]) -> None:
    for name, parameter in parameters:
        if holds_shards(parameter):
            raise RuntimeError(
                f"lazyshard: '{name}' is sharded, and its gradient is averaged already, so the "
                f"model must not be wrapped in {wrapper}. Run the script with `-m lazyshard`, or "
                "use lazyshard.DistributedDataParallel, lazyshard.hf.Trainer, "
                "lazyshard.hf.Accelerator or lazyshard.lightning.Strategy in place of the stock "
                "class."
            )


def refusing_module(wrapper: str, initialize: Function) -> Function:
    @functools.wraps(initialize)
    def check_then_initialize(self: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        ignored = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
        if not getattr(type(self), "shards_its_module", False):
            named = (n for n in module.named_parameters() if n[0] not in ignored)
            _check_not_sharded(wrapper, named)
        initialize(self, module, *args, **kwargs)

    return check_then_initialize


def refusing_group(initialize: Function) -> Function:
    @functools.wraps(initialize)
    def check_then_initialize(self: Any, params: Any, modules: Any, *a: Any, **kwargs: Any) -> None:
        managed = set(map(id, params))
        named = ((name, p) for m in modules for name, p in m.named_parameters() if id(p) in managed)
        _check_not_sharded("fully_shard", named)
        initialize(self, params, modules, *a, **kwargs)

    return check_then_initialize
