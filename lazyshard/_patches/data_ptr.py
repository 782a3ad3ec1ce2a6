"""Lets `data_ptr()` gather a weight where it is known how long the pointer is needed."""

import functools
import inspect
import sys
import threading
import types
from typing import Any

import torch

from lazyshard import _native
from lazyshard._core.scopes import Pins
from lazyshard._core.tensor import is_lazy
from lazyshard._patches.method_patch import standing_for
from lazyshard._patches.patch import Function

_AUTOGRAD_METHODS = ("forward", "backward", "vjp", "jvp")


class _Thread(threading.local):
    compared: list[Pins] | None = None  # While a method runs that only compares pointers.


_thread = _Thread()


@functools.cache
def _is_autograd_function(code: types.CodeType) -> bool:
    todo: list[type] = [torch.autograd.Function]
    while todo:
        cls = todo.pop()
        method = vars(cls).get(code.co_name)
        if method is not None and getattr(inspect.unwrap(method), "__code__", None) is code:
            return True
        todo += cls.__subclasses__()
    return False


def _pin_for_caller(tensor: torch.Tensor) -> bool:
    """Keeps a weight gathered until the autograd.Function that is running returns, if one is.

    That is where Triton and ctypes kernels are launched. Elsewhere nothing says how long a pointer
    is needed, or that it is only read.
    """
    if not _native.is_parameter_or_cast(tensor):
        return False
    frame: types.FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name in _AUTOGRAD_METHODS and _is_autograd_function(frame.f_code):
            pins = Pins([tensor], watched=True)
            frame.f_locals.setdefault(".lazyshard_pins", []).append(pins)  # They go with the frame.
            return True
        frame = frame.f_back
    if _thread.compared is not None:
        _thread.compared.append(Pins([tensor]))
    return _thread.compared is not None


def gathering(original: Function) -> Function:
    def data_ptr(self: torch.Tensor) -> Any:
        try:
            return original(self)
        except RuntimeError:
            if not (is_lazy(self) and _pin_for_caller(self)):
                raise
        return original(self)

    return standing_for(original, data_ptr)


def comparing(method: Function) -> Function:
    """For a method that takes pointers only to ask whether two weights are tied."""

    @functools.wraps(method)
    def with_pins(*args: Any, **kwargs: Any) -> Any:
        outer, _thread.compared = _thread.compared, []
        try:
            return method(*args, **kwargs)
        finally:
            _thread.compared = outer

    return with_pins
