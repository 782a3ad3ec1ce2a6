"""`no_sync`."""

import contextlib
from collections.abc import Iterator

from torch import nn

from lazyshard._module.options import check_module

# Modules, where the native guard has parameters, since a forward inside may add some.
_unsynced: list[nn.Module] = []


@contextlib.contextmanager
def no_sync(module: nn.Module) -> Iterator[None]:
    """Inside, `backward()` reduces nothing of `module`: each rank adds to a whole gradient.

    The next `backward()` outside averages the sum. That saves traffic and costs the memory of the
    whole gradients; accumulating without it keeps them sharded. Every rank must do the same.
    """
    check_module("no_sync", module)
    _unsynced.append(module)
    try:
        yield
    finally:
        del _unsynced[[other is module for other in _unsynced].index(True)]


def unsynced_parameters() -> list[nn.Parameter]:
    return [parameter for module in _unsynced for parameter in module.parameters()]
