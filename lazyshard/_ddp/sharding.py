"""Shards a module as a DDP program expects of it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from lazyshard import _native
from lazyshard._api.model import shard
from lazyshard._core.tensor import is_sharded
from lazyshard._ddp import parking
from lazyshard._module import gates, registry

Options = dict[str, Any]

# The launcher sets these. The first gives the options for a process group, or for the default one.
default_options: Callable[[Any], Options] = lambda group: {"group": group}
listeners: list[Callable[[nn.Module], None]] = []


def is_covered(module: nn.Module) -> bool:
    """Whether all its parameters belong to models that have been sharded."""
    known = {id(p) for root, _ in registry.live() for p in root.parameters()}
    return all(id(p) in known for p in module.parameters())


def hand_over(module: nn.Module, moves_inputs: bool) -> None:
    """From now on the program places the inputs, and only a wrapper has gradients averaged."""
    if not moves_inputs and (sharding := registry.sharding_of(module)):
        sharding.policy.device = None
    gates.gate_of(module)
    for listener in listeners:
        listener(module)


def shard_for_ddp(module: nn.Module, group: Any, options: Options, ignored: list[Any]) -> None:
    """Collective. A module that is sharded already stays as it is, unless there are `options`."""
    parked_on = parking.take_to_host(module)
    if parked_on is None and not options and not ignored and is_covered(module):
        registry.adopt_new_parameters()
        hand_over(module, moves_inputs=True)
        return
    chosen = default_options(group) | {"device": parked_on} | options
    given = chosen.get("ignore", ())
    chosen["ignore"] = [
        *ignored,
        *([given] if isinstance(given, nn.Module | torch.Tensor) else given),
    ]
    gate = gates.gate_of(module)
    shard(module, **chosen)
    gates.restore(gate)
    for parameter in module.parameters() if parked_on else ():
        if parameter.device != parked_on:
            _native.rebind(parameter, parameter.detach().to(parked_on))
    hand_over(module, moves_inputs=options.get("device") is not None)


def take_first_values(module: nn.Module) -> None:
    """Collective. For a model that was sharded earlier, and that the ranks have since written."""
    _native.take_first_values([p for p in module.parameters() if is_sharded(p)])


def set_reduce_dtype(module: nn.Module, dtype: torch.dtype) -> None:
    """Collective."""
    own = set(map(id, module.parameters()))
    for root, sharding in registry.live():
        if not own.isdisjoint(map(id, root.parameters())):
            native = sharding.options.native | {"reduce_dtype": dtype}
            sharding.options = dataclasses.replace(sharding.options, native=native)
            sharding.apply(root, buffers={}, device=None)
