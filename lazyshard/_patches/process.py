"""Python's side of signals, of exit, and of the calls that the native library makes back."""

import atexit
import functools
import multiprocessing.util
import os
import sys
import threading

from lazyshard import _native
from lazyshard._core import signals
from lazyshard._module import early_steps, wrapped
from lazyshard._patches import backward


def _check_interrupt(signalled: bool) -> None:
    """Merely running it lets the main thread handle signals. But an accelerator's backward waits
    on another thread, while the main one cannot.
    """
    helps_main = backward.is_running() and threading.current_thread() is not threading.main_thread()
    if signalled and helps_main and signals.is_default_interrupt():
        raise KeyboardInterrupt
    signals.run_overdue_handlers()


def give_callbacks() -> None:
    _native.provide("_step_parameters", early_steps.step)
    _native.provide("_unwrap_gradient", wrapped.unwrap_gradient)
    _native.provide("_wrap_gradients", wrapped.wrap_gradients)
    _native.provide("_check_interrupt", _check_interrupt)
    _native.watch_for_interrupts(True)
    atexit.register(_native.watch_for_interrupts, False)


def _leave() -> None:
    error = sys.exc_info()[1]
    clean = error is None or (isinstance(error, SystemExit) and error.code in (None, 0))
    if not _native.leave(not clean):  # It has printed the broken rule.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)


@functools.cache
def shake_hands_at_exit(_process: int) -> None:
    """The library does that in exit(), which a forked multiprocessing child never calls."""
    if multiprocessing.parent_process() is not None:
        multiprocessing.util.Finalize(None, _leave, exitpriority=-100)
