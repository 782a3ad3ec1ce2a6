"""Quantized weights and optimizer state, which are stored as their inner tensors."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from lazyshard import _compat
from lazyshard._core.wrappers import children_of, is_wrapper, named_inner, peeled

_HEADER = "__wrapper__"


def is_packed(value: object) -> bool:
    """A wrapper whose values no one ordinary tensor holds."""
    if not (isinstance(value, torch.Tensor) and is_wrapper(local := peeled(value))):
        return False
    if _compat.is_dtensor(value):
        raise ValueError(
            f"the state holds a {type(local).__name__} inside a DTensor, whose inner tensors have "
            "no placements. Let each rank keep its own with torch.save"
        )
    return True


def flattened(entries: dict[str, Any]) -> dict[str, Any]:
    """A model's state dict, with keys such as `weight.qdata`. The model has the rest."""
    flat: dict[str, Any] = {}
    for name, value in entries.items():
        flat |= named_inner({name: value}) if is_packed(value) else {name: value}
    return flat


def described(value: Any) -> Any:
    """A value of an optimizer's state, with all that it takes to make it again."""
    if not is_packed(value):
        return value
    kind, context = type(value), value.__tensor_flatten__()[1]
    header = kind.__module__, kind.__qualname__, context, tuple(value.shape), value.stride()
    return {_HEADER: header} | {name: described(t) for name, t in children_of(value).items()}


def class_of(node: Any) -> Any:
    """Of what `described` has made. Nothing is imported: the optimizer's package has done so."""
    if not (isinstance(node, dict) and _HEADER in node):
        return None
    module, name, *_ = node[_HEADER]
    find = lambda owner, part: getattr(owner, part, None)
    kind = functools.reduce(find, name.split("."), sys.modules.get(module))
    if not (isinstance(kind, type) and hasattr(kind, "__tensor_unflatten__")):
        raise ValueError(
            f"the checkpoint's optimizer has state of the class {module}.{name}, which this "
            "program has not imported. Make the optimizer as it was made then"
        )
    return kind


def restored(node: Any, allocate: Callable[[Any], torch.Tensor]) -> torch.Tensor:
    if (kind := class_of(node)) is None:
        return allocate(node)
    _, _, context, shape, stride = node[_HEADER]
    children = {name: restored(item, allocate) for name, item in node.items() if name != _HEADER}
    wrapper: torch.Tensor = kind.__tensor_unflatten__(children, context, torch.Size(shape), stride)
    return wrapper
