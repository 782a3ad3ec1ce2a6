"""What is kept beside quantized weights and state. It is known by its attributes alone."""

import contextlib
from collections.abc import Container, Iterator
from typing import Any

import torch
from torch import nn

from lazyshard import _compat, _native
from lazyshard._core import wrappers
from lazyshard._core.tensor import is_lazy

_SETTINGS = ".quant_state.bitsandbytes__"
_BLOCK_SCALES = "absmax1", "absmax2"  # In the state of bitsandbytes' optimizers.
_CODEBOOK_SIZE = 256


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


def move_scales(root: nn.Module, names: Container[str], device: torch.device | None) -> None:
    """Does what `to(device)` would do, but for moving the weights that `names` lists.

    A layer that has not been quantized yet is so now, on the device.
    """
    for prefix, layer in _compat.walk(root) if device is not None else ():
        weight: Any = _compat.own_parameters(layer).get("weight")
        if f"{prefix}weight" not in names or weight.is_meta:
            continue
        is_8_bit = "SCB" in vars(weight) and not weight.has_fp16_weights
        is_raw = (
            weight.is_floating_point() if is_8_bit else vars(weight).get("bnb_quantized") is False
        )
        if is_raw and not is_lazy(weight):
            home = weight.device
            weight.to(device)  # In place, this once.
            weight.data = weight.data.to(home)
            if is_8_bit:
                weight.CB = weight.data
        if vars(weight).get("quant_state") is not None:
            weight.quant_state.to(device)
        holders: list[Any] = [weight, layer.state] if is_8_bit else []
        for holder in holders:
            if holder.SCB is not None:
                holder.SCB = holder.SCB.to(device)


def load_scales(root: nn.Module, entries: dict[str, Any]) -> None:
    """Takes the 4-bit layers' scales out of a state dict, since they save them but load none."""
    for key in [key for key in entries if is_settings_key(key)]:
        name = key.partition(_SETTINGS)[0]
        own = [other for other in entries if other.startswith(f"{name}.")]
        parts = {other.removeprefix(f"{name}."): entries.pop(other) for other in own}
        layer: Any = root.get_submodule(name.rpartition(".")[0])
        state = type(layer.weight.quant_state).from_dict(parts, layer.weight.device)
        layer.quant_state = layer.weight.quant_state = state


@contextlib.contextmanager
def scales_on_weights(root: nn.Module) -> Iterator[None]:
    """An 8-bit layer takes its scales off its weight at its first forward, but loads them there."""
    moved = []
    for _, layer in _compat.walk(root):
        weight: Any = _compat.own_parameters(layer).get("weight")
        if weight is not None and vars(weight).get("SCB", ()) is None:
            weight.SCB = getattr(vars(layer).get("state"), "SCB", None)
            moved.append(weight)
    try:
        yield
    finally:
        for weight in moved:
            weight.SCB = None


def shard_codes(parameter: torch.Tensor, tensor: torch.Tensor) -> None:
    """Inside a collective scope. Codes and scales may have another shape than their parameter."""
    if tensor.numel() > _CODEBOOK_SIZE and not is_lazy(tensor):
        _native.shard_beside(wrappers.carrier_of(parameter), tensor)


def shard_packed_state(parameter: torch.Tensor, state: dict[str, Any]) -> None:
    """The same for all of a parameter's state that is quantized."""
    for key, value in state.items() if wrappers.holds_shards(parameter) else ():
        if isinstance(value, torch.Tensor) and (
            key in _BLOCK_SCALES or wrappers.is_wrapper(wrappers.peeled(value))
        ):
            for tensor in wrappers.inner([value]):
                shard_codes(parameter, tensor)
