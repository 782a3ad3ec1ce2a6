"""The context managers that open collective scopes, and `gathered`."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import nn

from lazyshard import _native
from lazyshard._core import wrappers


@contextlib.contextmanager
def closing_with(op: Callable[[bool], None]) -> Iterator[None]:
    """Ends with the native `op`, which is told whether the body completed."""
    try:
        yield
    except BaseException:
        op(False)
        raise
    op(True)


@contextlib.contextmanager
def collective() -> Iterator[None]:
    """A scope in which every rank runs the same ops, as in `optimizer.step()`.

    Pointwise ops and `*_like` on sharded tensors then run on the shards and give sharded results,
    and reductions move numbers, not tensors.
    """
    _native.enter_collective()
    with closing_with(_native.leave_collective):
        yield


@contextlib.contextmanager
def scope_over(tensors: list[torch.Tensor]) -> Iterator[None]:
    """A collective scope among the ranks that share the sharded ones of `tensors`."""
    _native.enter_scope_over(wrappers.inner(tensors))
    with closing_with(_native.leave_collective):
        yield


@contextlib.contextmanager
def overwriting(
    sharded: list[torch.Tensor], numbers: Sequence[float] = (), plain: Sequence[torch.Tensor] = ()
) -> Iterator[None]:
    """A collective write, in which the body sets each rank's own elements.

    The `numbers` and `plain` tensors that it uses must be the same on every rank.
    """
    with scope_over(sharded):
        _native.begin_overwrite(sharded, numbers, plain)
        yield
        for device in {tensor.device for tensor in sharded if not tensor.is_cpu}:
            torch.accelerator.current_stream(device).synchronize()  # Peers read on other streams.


class Pins:
    """Keeps tensors gathered until it is released or dropped.

    If one is `watched`, a write through its pointer fails the job. What is not `writable` is not
    copied.
    """

    def __init__(
        self, tensors: list[torch.Tensor], watched: bool = False, writable: bool = True
    ) -> None:
        handle = _native.hold_gathered(tensors, watched, writable)
        self.release = weakref.finalize(self, _native.leave_gathered, handle)
        self.release.atexit = False
        _native.enter_guard(handle)


@contextlib.contextmanager
def gathered(*modules_or_tensors: nn.Module | torch.Tensor) -> Iterator[None]:
    """Keeps sharded tensors whole on this rank, for code that reads raw pointers.

    Any rank may do this alone. The pointers are to a scratch copy, which is then discarded.
    """
    tensors: list[torch.Tensor] = []
    for item in modules_or_tensors:
        if not isinstance(item, nn.Module | torch.Tensor):
            raise TypeError(
                f"lazyshard: gathered takes modules and tensors, not {type(item).__name__}."
            )
        tensors += [*item.parameters(), *item.buffers()] if isinstance(item, nn.Module) else [item]
    pins = Pins(wrappers.inner(tensors))
    try:
        yield
    finally:
        pins.release()
