"""Checkpoints. torch.distributed.checkpoint is slow to import, so that waits until it is needed."""

import os
from collections.abc import Mapping, MutableMapping
from concurrent.futures import Future
from typing import Any

import torch
from torch import nn

from lazyshard._module import options


def _check(function: str, path: object, module: object, optimizer: object, extra: object) -> None:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"lazyshard: {function} takes the path first, not a {type(path).__name__}.")
    options.check_module(function, module)
    if optimizer is not None and not hasattr(optimizer, "param_groups"):
        raise TypeError(
            f"lazyshard: {function} takes one optimizer, not {type(optimizer).__name__}. Further "
            "ones go in `extra`."
        )
    kind = Mapping if function == "save" else MutableMapping
    if not (extra is None or (isinstance(extra, kind) and all(isinstance(k, str) for k in extra))):
        raise TypeError(f"lazyshard: {function} takes a dict with names for keys as `extra`.")


def save(
    path: str | os.PathLike[str],
    module: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    extra: Mapping[str, Any] | None = None,
    background: bool = False,
) -> Future[None] | None:
    """Writes the model, and the optimizer if given, to the folder `path`. Every rank must call it.

    Each rank writes its own shards, so all must see that folder. A checkpoint that is there already
    stays whole until the new one is.

    Args:
        extra: By name, objects with `state_dict` and `load_state_dict`, and values that
            `torch.load(weights_only=True)` reads. If it is given, each rank's random state is
            stored too, and so is whatever else is not sharded and differs between the ranks.
        background: Returns a future at once. The checkpoint has the values of this moment. The next
            save waits for it, as does the exit, and those report a failure that nobody has seen.
    """
    from lazyshard._checkpoint import saving

    _check("save", path, module, optimizer, extra)
    return saving.save(os.fspath(path), module, optimizer, extra, bool(background))


def load(
    path: str | os.PathLike[str],
    module: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    extra: MutableMapping[str, Any] | None = None,
) -> None:
    """Fills the model, and the optimizer if given, from `path`. Every rank must call it.

    It takes a folder from `save` or torch.distributed.checkpoint, a .safetensors file, a Hugging
    Face folder, or a state dict from `torch.save`. The model may be sharded in any way, or not at
    all. If the checkpoint does not fit, every rank raises and nothing has changed.

    Args:
        extra: Some or all of the names that `save` had. Its objects are restored, its plain values
            are replaced in this dict, and the random state is restored. At another world size,
            those that differed between the ranks stay as they are, with a warning.
    """
    from lazyshard._checkpoint import loading

    _check("load", path, module, optimizer, extra)
    loading.load(os.fspath(path), module, optimizer, extra)
