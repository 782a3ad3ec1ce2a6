"""Keeps the program's signal handlers from running where they would read wrong values."""

import _signal  # signal's own functions convert to enums, which is too slow for every step.
import contextlib
import functools
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

Handler = Callable[[int, Any], Any]

_NUMBERS = sorted(map(int, signal.valid_signals()))
_PATIENCE = 1.0  # Seconds for which a handler waits for the end of a step.

_deferred: list[tuple[float, Handler, int, Any]] = []
_deferring = False


@contextlib.contextmanager
def wrapping_handlers(around: Callable[[Handler, int, Any], None]) -> Iterator[None]:
    """Inside, a signal calls `around(its handler, number, frame)`."""
    handlers = map(_signal.getsignal, _NUMBERS)
    originals = {n: handler for n, handler in zip(_NUMBERS, handlers) if callable(handler)}
    if threading.current_thread() is not threading.main_thread():  # No other runs handlers.
        originals = {}
    wrappers = {n: functools.partial(around, handler) for n, handler in originals.items()}
    try:
        for number, wrapper in wrappers.items():
            _signal.signal(number, wrapper)
        yield
    finally:
        for number, wrapper in wrappers.items():
            if _signal.getsignal(number) is wrapper:  # Unless the program has set another.
                _signal.signal(number, originals[number])


def is_default_interrupt() -> bool:
    """Whether Ctrl-C raises KeyboardInterrupt."""
    handler = _signal.getsignal(signal.SIGINT)
    while isinstance(handler, functools.partial) and handler.args:
        handler = handler.args[0]
    return handler is signal.default_int_handler


def _defer(handler: Handler, number: int, frame: Any) -> None:
    if _deferring:
        _deferred.append((time.monotonic(), handler, number, frame))
    else:
        handler(number, frame)


@contextlib.contextmanager
def deferring(defer: bool = True) -> Iterator[None]:
    """Handlers run when the body ends. Midway through a step, the ranks' parts do not match."""
    global _deferring
    if defer == _deferring or threading.current_thread() is not threading.main_thread():
        yield
        return
    try:
        with wrapping_handlers(_defer) if defer else contextlib.nullcontext():
            _deferring = defer
            yield
    finally:
        _deferring = not defer
        while _deferred and not _deferring:
            _, handler, number, frame = _deferred.pop(0)
            handler(number, frame)


def run_overdue_handlers() -> None:
    """A step that is stuck must still end at Ctrl-C, or at a watchdog's signal."""
    on_main = threading.current_thread() is threading.main_thread()
    while on_main and _deferred and time.monotonic() - _deferred[0][0] > _PATIENCE:
        _, handler, number, frame = _deferred.pop(0)
        handler(number, frame)
