"""The launcher's changes to how checkpoints are read."""

import functools
from typing import Any
from unittest import mock

import torch

from lazyshard import _native
from lazyshard._core.tensor import is_lazy, is_sharded
from lazyshard._patches.patch import Function


def sharding_loaded_state(place: Function) -> Any:
    """`load_state_dict` moves each tensor to its parameter's device, where not all would fit."""

    @functools.wraps(place)
    def place_then_shard(
        param: torch.Tensor, value: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        state = place(param, value, *args, **kwargs)
        if is_sharded(param) and type(state) is torch.Tensor and not is_lazy(state):
            _native.match_state(param, state := state.detach().clone() if state is value else state)
        return state

    return staticmethod(place_then_shard)


def defaulting_to_host(load_state: Function) -> Function:
    """Accelerate would read the whole checkpoint onto the device."""
    return functools.wraps(load_state)(
        lambda *args, **kwargs: load_state(*args, **{"map_location": "cpu"} | kwargs)
    )


def loading_on_host(method: Function) -> Function:
    """So would this method of the Trainer's, which has no such argument."""

    @functools.wraps(method)
    def load_on_host(*args: Any, **kwargs: Any) -> Any:
        load = torch.load
        on_host = lambda file, map_location=None, **rest: load(file, map_location and "cpu", **rest)
        with mock.patch.object(torch, "load", on_host):
            return method(*args, **kwargs)

    return load_on_host
