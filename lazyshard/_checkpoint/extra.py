"""What a job keeps beside its model and optimizer, and each rank's random state."""

import itertools
import random
import sys
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any

import torch
from torch import nn

from lazyshard import _compat
from lazyshard._checkpoint.boxes import has_boxes
from lazyshard._checkpoint.pickles import Opaque
from lazyshard._checkpoint.stored import Add, allocate_whole
from lazyshard._core import nested
from lazyshard._core.parameter_groups import parameters_of
from lazyshard._core.wrappers import holds_shards


def is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _is_split(tensor: torch.Tensor) -> bool:
    return holds_shards(tensor) or _compat.is_dtensor(tensor)


def models_in(extra: Mapping[str, Any]) -> dict[str, nn.Module]:
    return {name: value for name, value in sorted(extra.items()) if isinstance(value, nn.Module)}


def is_optimizer(value: object) -> bool:
    return is_stateful(value) and hasattr(value, "param_groups")


def goes_by_name(optimizer: torch.optim.Optimizer, models: Iterable[nn.Module]) -> bool:
    """Whether its state is stored as the first optimizer's is, and not as one value."""
    known, own = {id(p) for model in models for p in model.parameters()}, parameters_of(optimizer)
    return any(map(_is_split, own)) or all(id(p) in known for p in own)


def _state_of(value: Any) -> Any:
    return value.state_dict() if is_stateful(value) else value


def _tensors_in(state: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    nested.map_tensors(state, note)
    return found


def described(value: Any) -> dict[str, Any]:
    """One pickle, with the sharded tensors beside it. Those go by their place among all."""
    split: dict[str, torch.Tensor] = {}
    places = itertools.count()

    def convert(tensor: torch.Tensor) -> torch.Tensor:
        place = str(next(places))
        if _is_split(tensor):
            split[place] = tensor.detach()
            return torch.empty(0, device="cpu")
        return tensor.detach().to("cpu", copy=True)  # A view would bring its whole storage.

    return {"value": Opaque(nested.map_tensors(_state_of(value), convert)), "tensors": split}


class ValueLoad:
    """Of what `described` has saved, into `holder[name]`.

    If that has as many tensors now, they say how the new ones are sharded, and on which device.
    """

    def __init__(self, saved: dict[str, Any], holder: MutableMapping[str, Any], name: str) -> None:
        self._saved, self._holder, self._name = saved, holder, name
        old = _tensors_in(_state_of(holder[name]))
        if isinstance(holder[name], nn.Parameter):
            found = saved.get("tensors", {}).get("0", saved["value"])
            if getattr(found, "shape", None) != holder[name].shape:
                raise ValueError(f"the parameter '{name}' in `extra` was saved with another shape")
        self._old = old if len(old) == len(_tensors_in(saved["value"])) else []

    def allocate(self, add: Add) -> None:
        places = itertools.count()

        def convert(tensor: torch.Tensor) -> Any:
            place = next(places)
            like = self._old[place] if self._old else tensor
            if (stored := self._saved.get("tensors", {}).get(str(place))) is None:
                return tensor if like.is_meta else tensor.to(like.device)
            if has_boxes(like) and (like.shape, like.dtype) == (stored.shape, stored.dtype):
                return add(stored, torch.empty_like(like))  # `like` may be another's alias.
            return allocate_whole(stored, add)

        self._state = nested.map_tensors(self._saved["value"], convert)

    def finish(self) -> None:
        if is_stateful(value := self._holder[self._name]):
            value.load_state_dict(self._state)
        elif isinstance(value, nn.Parameter):  # An optimizer may hold it.
            value.copy_(self._state)
        else:
            self._holder[self._name] = self._state


def _accelerator() -> Any:
    """Its module, if this rank uses one."""
    if (device := torch.accelerator.current_accelerator()) is None:
        return None
    module = torch.get_device_module(device)
    return module if getattr(module, "is_initialized", module.is_available)() else None


class RandomState:
    """Of the global generators: Python's, NumPy's, and torch's for the host and the device."""

    def state_dict(self) -> dict[str, Any]:
        state = {"python": random.getstate(), "cpu": torch.get_rng_state()}
        if numpy := sys.modules.get("numpy"):
            state["numpy"] = numpy.random.get_state(legacy=False)
        if module := _accelerator():
            state[module.__name__] = module.get_rng_state()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        random.setstate(state["python"])
        torch.set_rng_state(state["cpu"])
        if "numpy" in state:
            sys.modules["numpy"].random.set_state(state["numpy"])
        if (module := _accelerator()) and module.__name__ in state:
            module.set_rng_state(state[module.__name__])
