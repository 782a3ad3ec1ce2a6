"""Loads and calls the native library."""

from collections.abc import Callable
from typing import Any

import torch

from lazyshard import _library, _torch_internals

_prefix = _library.find_prefix()
_library.load(_prefix)


def library_path() -> str:
    """The native library, for `torch.ops.load_library`."""
    return str(_prefix / _library.LIBRARY)


def cmake_prefix_path() -> str:
    """What to put in `CMAKE_PREFIX_PATH` for `find_package(lazyshard)`."""
    return str(_prefix)


def call(name: str, *args: Any) -> Any:
    """Calls `torch.ops.lazyshard.<name>`, unseen by any mode."""
    # Not Unobserved, whose exit is Python code that Ctrl-C could cut short.
    with _torch_internals.no_function_modes(), _torch_internals.no_dispatch_modes():
        return getattr(torch.ops.lazyshard, name).default(*args)


_kernels = torch.library.Library("lazyshard", "IMPL")


def provide(name: str, kernel: Callable[..., None]) -> None:
    """Gives the native library a function to call back."""
    _kernels.impl(name, kernel, "CompositeImplicitAutograd")


call("_register_kernels")  # Claims the dispatch key, or says who has.
