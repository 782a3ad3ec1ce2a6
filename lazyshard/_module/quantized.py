"""What bitsandbytes keeps beside a quantized weight. It is known by its attributes alone."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from lazyshard import _compat, _native

_SETTINGS = ".quant_state.bitsandbytes__"


def is_packed(module: nn.Module) -> bool:
    """Its weight is 4-bit codes, whatever dtype they are stored in."""
    return "quant_state" in vars(module)


def is_settings_key(key: str) -> bool:
    """That entry of a state dict is text in a tensor, of any length."""
    return _SETTINGS in key


def _aliases(module: nn.Module) -> list[tuple[torch.Tensor, torch.Tensor]]:
    weight = _compat.own_parameters(module).get("weight")
    if weight is None or "CB" not in vars(weight):
        return []
    held = weight.CB, getattr(vars(module).get("state"), "CB", None)
    own = _compat.view_id(weight)
    return [(t, weight) for t in held if t is not None and _compat.view_id(t) == own]


@contextlib.contextmanager
def keeping_aliases(root: nn.Module) -> Iterator[None]:
    """An 8-bit layer computes with a second tensor on its weight's memory. That one follows."""
    aliases = [pair for _, module in _compat.walk(root) for pair in _aliases(module)]
    yield
    for alias, weight in aliases:
        _native.rebind(alias, weight)


def load_scales(root: nn.Module, entries: dict[str, Any]) -> None:
    """Takes the 4-bit layers' scales out of a state dict, since they save them but load none."""
    for key in [key for key in entries if is_settings_key(key)]:
        name = key.partition(_SETTINGS)[0]
        own = [other for other in entries if other.startswith(f"{name}.")]
        parts = {other.removeprefix(f"{name}."): entries.pop(other) for other in own}
        layer: Any = root.get_submodule(name.rpartition(".")[0])
        state = type(layer.weight.quant_state).from_dict(parts, layer.weight.device)
        layer.quant_state = layer.weight.quant_state = state
