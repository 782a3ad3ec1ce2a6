"""Refuses to let DDP or FSDP share a model with lazyshard: both would reduce its gradients."""

from collections.abc import Iterable

import torch
from torch import nn

from lazyshard import _torch_internals
from lazyshard._tensor import is_sharded

_WRAPPERS = {"DistributedDataParallel", "FullyShardedDataParallel", "FSDPModule"}


def check_not_wrapped(root: nn.Module) -> None:
    for cls in {type(module) for _, module in _torch_internals.walk(root)}:
        for base in cls.__mro__:
            if base.__name__ in _WRAPPERS and base.__module__.startswith("torch."):
                raise ValueError(
                    f"lazyshard: the model is already wrapped in {base.__name__}. lazyshard.shard "
                    "replaces that wrapper, so give it the bare model."
                )


def check_not_sharded(rival: str, parameters: Iterable[tuple[str, torch.Tensor]]) -> None:
    for name, parameter in parameters:
        if is_sharded(parameter):
            raise RuntimeError(
                f"lazyshard: '{name}' is sharded, and its gradient is averaged already, so the "
                f"model must not be wrapped in {rival}. If a trainer did that, use "
                "lazyshard.hf.Trainer, lazyshard.hf.Accelerator or lazyshard.lightning.Strategy "
                "in place of the stock class."
            )
