"""`no_sync`."""

import contextlib
from collections.abc import Iterator

from torch import nn

from lazyshard._module import gates
from lazyshard._module.options import check_module

# Modules, where the native guard has parameters, since a forward inside may add some.
_unsynced: list[nn.Module] = []


@contextlib.contextmanager
def no_sync(module: nn.Module) -> Iterator[None]:
    """Inside, `backward()` reduces nothing of `module`: each rank adds to a whole gradient.

    The next `backward()` outside averages the sum. That saves traffic and costs the memory of the
    whole gradients; accumulating without it keeps them sharded. The ranks may make different
    numbers of backwards inside, and none waits for another.
    """
    check_module("no_sync", module)
    _unsynced.append(module)
    try:
        yield
    finally:
        del _unsynced[[other is module for other in _unsynced].index(True)]


def unsynced_parameters() -> list[nn.Parameter]:
    return [p for module in _unsynced for p in module.parameters()] + gates.held_back()
