"""Lets torch.compile see an elementwise optimizer's step as one over this rank's shards.

Compiled over the whole tensors, it would gather every parameter, gradient and moment at once.
"""

import contextlib
import weakref
from collections.abc import Iterator

import torch
from torch import optim

from lazyshard import _native, _torch_internals
from lazyshard._parameter_groups import parameters_of
from lazyshard._scopes import overwriting
from lazyshard._tensor import is_sharded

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


@_torch_internals.uncompiled
def has_sharded(optimizer: optim.Optimizer) -> bool:
    return any(is_sharded(p) for p in parameters_of(optimizer))


@_torch_internals.uncompiled
def is_ready(optimizer: optim.Optimizer) -> bool:
    """If not, the step runs uncompiled. So does a parameter's first, which makes its state."""
    operands = _operands(optimizer)
    stepped = _stepped.setdefault(optimizer, set())
    fresh = {id(tensors[0]) for tensors in operands} - stepped
    stepped |= fresh
    return (
        type(optimizer) in _ELEMENTWISE
        and not fresh
        # A scalar parameter's state stays whole once it has been loaded.
        and all(p.dim() > 0 or len(rest) > 1 or not optimizer.state.get(p) for p, *rest in operands)
        and all(_native.call("_line_up", tensors) for tensors in operands)
    )


@contextlib.contextmanager
def on_own_shards(optimizer: optim.Optimizer) -> Iterator[None]:
    tensors = [tensor for operands in _operands(optimizer) for tensor in operands]
    wholes = [tensor.data for tensor in tensors]
    with overwriting(tensors):
        try:
            for tensor, whole in zip(tensors, wholes):
                _native.call("_lend", tensor, _native.call("_local_elements", whole))
            yield
        finally:
            for tensor, whole in zip(tensors, wholes):
                _native.call("_lend", tensor, whole)
