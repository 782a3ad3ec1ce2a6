"""How every trainer saves and loads its optimizers' state."""

import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from lazyshard import _checkpoint
from lazyshard._core.parameter_groups import parameters_of
from lazyshard._core.scopes import scope_over
from lazyshard._core.tensor import is_sharded


class _ParametersOf(nn.Module):
    """A model with nothing to save, since trainers store the weights in formats of their own.

    It names an optimizer's parameters by position, as a stock state dict does.
    """

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        super().__init__()
        self._held = parameters_of(optimizer)

    def named_parameters(self, *_: Any, **__: Any) -> Iterator[tuple[str, Any]]:
        return ((str(index), parameter) for index, parameter in enumerate(self._held))


def save_optimizer(folder: str | os.PathLike[str], optimizer: torch.optim.Optimizer) -> None:
    """Collective. Each rank writes its own shards."""
    _checkpoint.save(folder, _ParametersOf(optimizer), optimizer)


def load_optimizer(path: str | os.PathLike[str], optimizer: torch.optim.Optimizer) -> None:
    """Collective. From a folder of `save_optimizer`, or from a stock trainer's file."""
    _checkpoint.load(path, _ParametersOf(optimizer), optimizer)


def load_optimizer_state(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """Collective. Shards the state first: `load_state_dict` would put all of it on the device."""
    keys = (key for group in saved["param_groups"] for key in group["params"])
    parameters = dict(zip(keys, parameters_of(optimizer)))

    def like(parameter: Any, value: Any) -> Any:
        if not (is_sharded(parameter) and torch.is_tensor(value) and value.ndim):
            return value
        fits = value.shape == parameter.shape
        return torch.empty_like(parameter, dtype=value.dtype).copy_(value) if fits else value

    with torch.no_grad(), scope_over(list(parameters.values())):
        state = {
            key: {name: like(parameters[key], value) for name, value in entries.items()}
            if key in parameters
            else entries
            for key, entries in saved["state"].items()
        }
        optimizer.load_state_dict(saved | {"state": state})
