"""Gives an op its kernels on our key when Python registers one for it, or first looks it up."""

import functools
from typing import Any

from lazyshard import _native
from lazyshard._patches.patch import Function


def then_covering(function: Function) -> Function:
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        _native.register_kernels()
        return result

    return wrapper
