"""Lets torch.compile see an elementwise optimizer's step as one over this rank's shards.

Compiled over the whole tensors, it would gather every parameter, gradient and moment at once.
"""

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import optim

from lazyshard import _compat, _native
from lazyshard._core.parameter_groups import parameters_of, settings_of
from lazyshard._core.scopes import overwriting
from lazyshard._core.tensor import is_sharded
from lazyshard._core.wrappers import holds_shards, is_wrapper

_ELEMENTWISE = (optim.Adadelta, optim.Adagrad, optim.Adam, optim.Adamax, optim.AdamW, optim.ASGD)
_ELEMENTWISE += (optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD)  # type: ignore[assignment]

_stepped: weakref.WeakKeyDictionary[optim.Optimizer, set[int]] = weakref.WeakKeyDictionary()


def _operands(optimizer: optim.Optimizer) -> list[list[torch.Tensor]]:
    """Each sharded parameter that has a gradient, with that and the state of its shape."""
    return [
        [p, p.grad]
        + [
            value
            for value in optimizer.state.get(p, {}).values()
            if isinstance(value, torch.Tensor) and (value.dim() > 0 or is_sharded(value))
        ]
        for p in parameters_of(optimizer)
        if p.grad is not None and is_sharded(p)
    ]


@_compat.uncompiled
def has_sharded(optimizer: optim.Optimizer) -> bool:
    return any(map(holds_shards, parameters_of(optimizer)))


@_compat.uncompiled
def is_ready(optimizer: optim.Optimizer) -> bool:
    """If not, the step runs uncompiled. So does a parameter's first, which makes its state."""
    operands = _operands(optimizer)
    stepped = _stepped.setdefault(optimizer, set())
    fresh = {id(tensors[0]) for tensors in operands} - stepped
    stepped |= fresh
    return (
        type(optimizer) in _ELEMENTWISE
        and not fresh
        and not any(map(is_wrapper, parameters_of(optimizer)))
        # A scalar parameter's state stays whole once it has been loaded.
        and all(p.dim() > 0 or len(rest) > 1 or not optimizer.state.get(p) for p, *rest in operands)
        and all(_native.line_up(tensors) for tensors in operands)
    )


class _Twin:
    """An optimizer over this rank's shards. The real one keeps its tensors, for other threads.

    The compiler guards on identities, so the twin's tensors last from step to step.
    """

    def __init__(self, optimizer: optim.Optimizer) -> None:
        self.optimizer = object.__new__(type(optimizer))
        self._tensors: dict[tuple[int, str], torch.Tensor] = {}

    def _local(self, key: tuple[int, str], tensor: Any) -> Any:
        if not is_sharded(tensor):
            return tensor
        local = _native.local_elements(tensor)
        if key not in self._tensors:
            self._tensors[key] = local if key[1] else torch.nn.Parameter(local)
        _native.rebind(self._tensors[key], local)
        return self._tensors[key]

    def follow(self, optimizer: optim.Optimizer) -> None:
        vars(self.optimizer).update(vars(optimizer), param_groups=[], state=defaultdict(dict))
        for group in optimizer.param_groups:
            twins = []
            for p in (p for p in group["params"] if p.grad is not None):
                twins.append(twin := self._local((id(p), ""), p))
                if twin is not p:
                    twin.grad = _native.local_elements(p.grad)
                self.optimizer.state[twin] = {
                    name: self._local((id(p), name), value)
                    for name, value in optimizer.state.get(p, {}).items()
                }
            self.optimizer.param_groups.append(group | {"params": twins})

    def hand_back(self, optimizer: optim.Optimizer) -> None:
        """The compiler may have moved step counts and changed settings."""
        for group, own in zip(optimizer.param_groups, self.optimizer.param_groups):
            stepped = (p for p in group["params"] if p.grad is not None)
            for p, twin in zip(stepped, own["params"]):
                for name, value in self.optimizer.state[twin].items():
                    if value is not self._tensors.get((id(p), name)):
                        optimizer.state[p][name] = value
                if twin is not p:
                    twin.grad = None
            group.update(own | {"params": group["params"]})
        for tensor in self._tensors.values():  # So that they keep no shard alive.
            _native.rebind(tensor, tensor.new_empty(0))


_twins: weakref.WeakKeyDictionary[optim.Optimizer, _Twin] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def on_own_shards(optimizer: optim.Optimizer) -> Iterator[optim.Optimizer]:
    """Gives the optimizer to step in its place."""
    twin = _twins.setdefault(optimizer, _Twin(optimizer))
    tensors = [tensor for operands in _operands(optimizer) for tensor in operands]
    with overwriting(tensors, *settings_of(optimizer)):
        twin.follow(optimizer)
        try:
            yield twin.optimizer
        finally:
            twin.hand_back(optimizer)
            vars(twin.optimizer).clear()  # It would keep the real one alive.
