"""The save that is in flight, and what becomes of its failure."""

import concurrent.futures
import contextlib
import functools
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from lazyshard import _native
from lazyshard._checkpoint import progress
from lazyshard._checkpoint.agreement import Ranks

_NICENESS = 10  # It takes the time that training leaves, and a tenth of a core that is busy.


class Save(concurrent.futures.Future[None]):
    """It knows whether the program has looked at its outcome."""

    def __init__(self, title: str, is_first: bool) -> None:
        super().__init__()
        self._title, self._is_first, self._share = title, is_first, 0.0
        self._process = os.getpid()
        self.was_seen = False

    def result(self, timeout: float | None = None) -> None:
        if (error := self.exception(timeout)) is not None:
            raise error

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = self.wait() if timeout is None else super().exception(timeout)
        self.was_seen = True
        return error

    def wait(self, shows_progress: bool = True) -> BaseException | None:
        if self._process != os.getpid():  # A forked child has no thread that would finish it.
            return None
        if shows_progress and not self.done():
            with progress.showing(self._title, self._is_first) as advance:
                while not self.done():
                    with contextlib.suppress(concurrent.futures.TimeoutError):
                        super().exception(0.2)
                    advance(self._share)
        return super().exception()

    def run(self, work: Callable[[progress.Advance], None]) -> None:
        with contextlib.suppress(OSError):
            os.nice(_NICENESS)  # On Linux, of this thread alone.
        try:
            work(functools.partial(setattr, self, "_share"))
        except BaseException as error:
            self.set_exception(error)
        else:
            self.set_result(None)


_latest: list[Save] = []


def start(title: str, is_first: bool, work: Callable[[progress.Advance], None]) -> Save:
    _wait_at_exit(os.getpid())
    save = Save(title, is_first)
    save.set_running_or_notify_cancel()
    threading.Thread(target=save.run, args=[work], name="lazyshard.save", daemon=True).start()
    _latest[:] = [save]
    return save


def wait() -> None:
    for save in _latest:
        save.wait()


def raise_unseen_failure(ranks: Ranks) -> None:
    """Collective. Of the last save, unless some rank has looked at it."""
    error, was_seen = (_latest[0].wait(), _latest[0].was_seen) if _latest else (None, False)
    text = ranks.first_text(str(error or ""))
    _latest.clear()
    if text and not ranks.first_text("seen" * (was_seen and error is not None)):
        kind = OSError if error is None else type(error)
        raise kind(
            "lazyshard: the last background save failed, and this one has not been made. "
            + text.removeprefix("lazyshard: ")
        ) from error


def _at_exit() -> None:
    for save in _latest:
        # Some releases of Python start no thread at exit, and the bar has one.
        if (error := save.wait(shows_progress=False)) is None or save.was_seen:
            continue
        print(f"{error} That was the last background save.", file=sys.stderr, flush=True)
        _native.fail_at_exit()
        if multiprocessing.parent_process() is not None:  # Such a child may never call exit().
            sys.stdout.flush()
            _native.leave(True)
            os._exit(1)


@functools.cache
def _wait_at_exit(_process: int) -> Any:
    """Unlike `atexit`, this also runs in a child of `multiprocessing`."""
    return multiprocessing.util.Finalize(None, _at_exit, exitpriority=0)
