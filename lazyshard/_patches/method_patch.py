"""Replaces a method of `torch.Tensor` without hiding the original from other libraries."""

import functools
import types
from typing import Any

import torch

from lazyshard._patches.patch import Function


class _StandIn:
    """A subclass's `__torch_function__` is given what `torch.Tensor` now has under the method's
    name, and often looks that up in a table that it made earlier. So this equals the original.
    """

    def __init__(self, original: Function, method: Function) -> None:
        functools.update_wrapper(self, original)
        self._original, self._method = original, method

    def __get__(self, tensor: Any, owner: Any = None) -> Any:
        return self if tensor is None else types.MethodType(self._method, tensor)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._method(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (torch.Tensor, self._original.__name__)


def standing_for(original: Function, method: Function) -> Function:
    return _StandIn(original, functools.wraps(original)(method))
