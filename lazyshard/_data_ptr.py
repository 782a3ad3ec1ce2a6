"""Lets `data_ptr()` gather a weight where it is known how long the pointer is needed."""

import functools
import inspect
import sys
import types
from typing import Any

import torch

from lazyshard import _native
from lazyshard._method_patch import Method, patch
from lazyshard._scopes import Pins
from lazyshard._tensor import is_lazy

_AUTOGRAD_METHODS = ("forward", "backward", "vjp", "jvp")
_COMPARERS = {"_unload_and_optionally_merge"}  # PEFT's. It only asks whether two weights are tied.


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
    frame: types.FrameType | None = sys._getframe()
    while frame is not None:
        code = frame.f_code
        is_function = code.co_name in _AUTOGRAD_METHODS and _is_autograd_function(code)
        if is_function or code.co_name in _COMPARERS:
            if not _native.call("_is_parameter_or_cast", tensor):
                return False
            pins = Pins([tensor], watched=is_function)
            frame.f_locals.setdefault(".lazyshard_pins", []).append(pins)  # They go with the frame.
            return True
        frame = frame.f_back
    return False


def _gathering(original: Method) -> Method:
    def data_ptr(self: torch.Tensor) -> Any:
        try:
            return original(self)
        except RuntimeError:
            if not (is_lazy(self) and _pin_for_caller(self)):
                raise
        return original(self)

    return data_ptr


def install() -> None:
    patch("data_ptr", _gathering)
