"""DDP's rule for when gradients are averaged: in the first backward after a forward that asked."""

import dataclasses
import weakref
from collections.abc import Callable

import torch
from torch import nn

from lazyshard import _compat, _native
from lazyshard._core import wrappers


@dataclasses.dataclass
class Gate:
    """While it is closed, its module's gradients stay on their rank, as under `no_sync`."""

    module: weakref.ref[nn.Module]
    is_open: bool = False
    is_uneven: bool = False  # Some ranks have joined.
    scale: float = 1.0  # For the next average.
    ignored_names: frozenset[str] = frozenset()
    shard_first: Callable[[], None] | None = None  # For a module that is not sharded yet.

    def parameters(self) -> list[nn.Parameter]:
        module = self.module()
        parameters = () if module is None else module.named_parameters()
        return [p for name, p in parameters if name not in self.ignored_names]


_gates: dict[int, Gate] = {}  # By the module's id. Oldest first: all ranks share that order.


def gate_of(module: nn.Module) -> Gate:
    """It lasts as long as the module: once DDP's wrapper is gone, nothing is averaged."""
    if (key := id(module)) not in _gates:
        _gates[key] = Gate(weakref.ref(module, lambda _: _gates.pop(key, None)))
    return _gates[key]


def remove(module: nn.Module) -> None:
    _gates.pop(id(module), None)


def restore(gate: Gate) -> None:
    _gates[id(gate.module())] = gate


def _open_gates() -> list[Gate]:
    return [gate for gate in list(_gates.values()) if gate.is_open]


def held_back() -> list[nn.Parameter]:
    closed = [gate for gate in list(_gates.values()) if not gate.is_open]
    passing = {id(p) for gate in _open_gates() for p in gate.parameters()} if closed else set()
    return [p for gate in closed for p in gate.parameters() if id(p) not in passing]


def parameters_of_copies() -> list[nn.Parameter]:
    return [p for gate in _open_gates() if gate.shard_first for p in gate.parameters()]


def shard_copies() -> None:
    """Collective. One rank may copy a wrapper alone, so a copy is sharded only to be trained."""
    for gate in _open_gates():
        if shard := gate.shard_first:
            gate.shard_first = None
            shard()


def is_uneven() -> bool:
    return any(gate.is_uneven for gate in _open_gates())


@torch.no_grad()
def close_after_backward() -> None:
    for gate in _open_gates():
        if _native.were_reached(wrappers.inner(parameters := gate.parameters())):
            for parameter in parameters if gate.scale != 1 else ():
                if parameter.grad is not None:
                    parameter.grad.mul_(gate.scale)
            gate.is_open = gate.is_uneven = False
            gate.scale = 1.0


def close_inside(root: nn.Module) -> None:
    for _, module in _compat.walk(root):
        if gate := _gates.get(id(module)):
            gate.is_open = False
