"""Tensor subclasses that keep their values in inner tensors: DTensors, and torchao's weights.

The inner tensors are what is sharded. See Note [Wrappers] in the native library.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lazyshard import _compat, _native
from lazyshard._core.tensor import is_sharded


def is_wrapper(value: object) -> bool:
    return isinstance(value, Tensor) and hasattr(value, "__tensor_flatten__")


def has_any(tensors: Sequence[Tensor]) -> bool:
    """Whether any is a wrapper. Every step asks, so this tries one tensor of each type."""
    return any(map(is_wrapper, dict(zip(map(type, tensors), tensors)).values()))


def children_of(wrapper: Any) -> dict[str, Tensor]:
    """By attribute. They may be wrappers too."""
    listed = ((name, getattr(wrapper, name)) for name in wrapper.__tensor_flatten__()[0])
    return {name: child for name, child in listed if isinstance(child, Tensor)}


def peeled(tensor: Tensor) -> Tensor:
    """Without the wrappers that hold its values on this rank as they are, and nothing else."""
    if _compat.is_dtensor(tensor):
        return peeled(_compat.local_of(tensor))
    children = [*children_of(tensor).values()] if is_wrapper(tensor) else []
    if [(child.shape, child.dtype) for child in children] == [(tensor.shape, tensor.dtype)]:
        return peeled(children[0])
    return tensor


def named_inner(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The ordinary tensors that hold their values, with names such as `weight.qdata`."""
    found: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        if is_wrapper(tensor) and is_wrapper(tensor := peeled(tensor)):
            found |= named_inner({f"{name}.{k}": v for k, v in children_of(tensor).items()})
        else:
            found[name] = tensor
    return found


def inner(tensors: Iterable[Tensor]) -> list[Tensor]:
    """The same without names."""
    tensors = list(tensors)
    if not has_any(tensors):
        return tensors
    found: list[Tensor] = []
    for tensor in tensors:
        if not is_wrapper(tensor):
            found.append(tensor)
        elif _compat.is_dtensor(tensor):
            found += inner([_compat.local_of(tensor)])
        else:
            found += inner(children_of(tensor).values())
    return found


def holds_shards(value: object) -> bool:
    """Whether it is sharded, or wraps a tensor that is."""
    return isinstance(value, Tensor) and any(map(is_sharded, inner([value])))


def carrier_of(tensor: Tensor) -> Tensor:
    """The one inner tensor that has the shape of its local gradient. Else a wrapper."""
    if not is_wrapper(tensor):
        return tensor
    if _compat.is_dtensor(tensor):
        return carrier_of(_compat.local_of(tensor))
    fitting = [child for child in children_of(tensor).values() if child.shape == tensor.shape]
    return carrier_of(fitting[0]) if len(fitting) == 1 else tensor


def is_quantized(tensor: Tensor) -> bool:
    """A wrapper that stores its values otherwise than in its own dtype."""
    carrier = carrier_of(tensor)
    return is_wrapper(carrier) or carrier.dtype != tensor.dtype


def rebuilt(tensor: Any, convert: Callable[[Tensor], Tensor]) -> Tensor:
    """A like wrapper, outside autograd, around what `convert` makes of each inner tensor."""
    if not is_wrapper(tensor):
        return convert(tensor)
    if _compat.is_dtensor(tensor):
        return _compat.dtensor_like(tensor, rebuilt(_compat.local_of(tensor), convert))
    children = {name: rebuilt(child, convert) for name, child in children_of(tensor).items()}
    context = tensor.__tensor_flatten__()[1]
    with torch.no_grad():
        new: Tensor = type(tensor).__tensor_unflatten__(
            children, context, tensor.shape, tensor.stride()
        )
    return new


def local_gradient(grad: Tensor | None) -> Tensor | None:
    return _compat.local_of(grad) if _compat.is_dtensor(grad) else grad


def placed_like(parameter: Tensor, local: Tensor) -> Tensor:
    """A gradient or state of `parameter`, from this rank's part of it."""
    return _compat.dtensor_like(parameter, local) if _compat.is_dtensor(parameter) else local


@contextlib.contextmanager
def gradients_on_carriers(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Inside, the native library finds each wrapper's gradient where it looks for one."""
    parameters = list(parameters)
    candidates = parameters if has_any(parameters) else []
    pairs = [(p, carrier_of(p)) for p in candidates if is_wrapper(p) and p.is_leaf]
    pairs = [(p, carrier) for p, carrier in pairs if is_sharded(carrier) and carrier.grad is None]
    if not pairs:
        yield
        return
    carriers = [carrier for _, carrier in pairs]
    try:
        _native.set_grads(carriers, [local_gradient(p.grad) for p, _ in pairs])
        yield
    finally:
        _native.set_grads(carriers, [None] * len(carriers))
