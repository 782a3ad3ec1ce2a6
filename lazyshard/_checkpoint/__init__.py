"""Checkpoints. torch.distributed.checkpoint is slow to import, so that waits until it is needed."""

import os

import torch
from torch import nn

from lazyshard._module import options


def _check(function: str, path: object, module: object, optimizer: object) -> None:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"lazyshard: {function} takes the path first, not a {type(path).__name__}.")
    options.check_module(function, module)
    if optimizer is not None and not hasattr(optimizer, "param_groups"):
        raise TypeError(
            f"lazyshard: {function} takes one optimizer, not {type(optimizer).__name__}."
        )


def save(
    path: str | os.PathLike[str], module: nn.Module, optimizer: torch.optim.Optimizer | None = None
) -> None:
    """Writes the model, and the optimizer if given, to the folder `path`. Every rank must call it.

    Each rank writes its own shards, so all must see that folder. A checkpoint that is there already
    stays whole until the new one is.
    """
    from lazyshard._checkpoint import saving

    _check("save", path, module, optimizer)
    saving.save(os.fspath(path), module, optimizer)


def load(
    path: str | os.PathLike[str], module: nn.Module, optimizer: torch.optim.Optimizer | None = None
) -> None:
    """Fills the model, and the optimizer if given, from `path`. Every rank must call it.

    It takes a folder from `save` or torch.distributed.checkpoint, a .safetensors file, a Hugging
    Face folder, or a state dict from `torch.save`. The model may be sharded in any way, or not at
    all. If the checkpoint does not fit, every rank raises and nothing has changed.
    """
    from lazyshard._checkpoint import loading

    _check("load", path, module, optimizer)
    loading.load(os.fspath(path), module, optimizer)
