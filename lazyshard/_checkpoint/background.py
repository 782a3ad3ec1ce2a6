"""The save that is in flight. Its thread meets the other ranks' through the job's store, since the
ranks' own channels keep one order with the training.
"""

import concurrent.futures
import contextlib
import functools
import multiprocessing.util
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from lazyshard import _native
from lazyshard._checkpoint import progress
from lazyshard._checkpoint.agreement import Meeting, Ranks

_NICENESS = 10  # It takes the time that training leaves, and a tenth of a core that is busy.
_LONGEST_PAUSE = 0.2  # Seconds between two looks at the store.
_FAREWELL = 5.0  # Seconds.


class StoreMeeting(Meeting):
    """Making it is collective."""

    def __init__(self, ranks: Ranks, token: str) -> None:
        super().__init__("lazyshard.save")
        self.is_first, self._grids, self._rounds = ranks.is_first, ranks.grids, 0
        if dist.is_initialized():
            assert dist.group.WORLD is not None
            store = dist.group.WORLD.get_group_store()
        elif ranks.members() == [self.rank]:
            store = dist.HashStore()
        else:
            raise ValueError("lazyshard: save in the background before destroy_process_group().")
        self._store: Any = dist.PrefixStore(f"lazyshard save {token}", store)
        self._store.append("members", f"{self.rank} ")
        ranks.first_text("")

    @functools.cached_property
    def _members(self) -> list[int]:
        return sorted(map(int, self._store.get("members").split()))

    def members(self) -> list[int]:
        return self._members

    def _arrive(self, name: str) -> None:
        if self._store.add(f"{name} count", 1) == len(self._members):
            self._store.set(name, "")

    def _await(self, name: str, seconds: float) -> bool:
        """The store's own wait would keep the program from using it."""
        pause, deadline = 0.001, time.monotonic() + seconds
        while not self._store.check([name]):
            for grid in self._grids:
                _native.check_for_losses(grid)
            if time.monotonic() > deadline:
                return False
            time.sleep(pause := min(1.5 * pause, _LONGEST_PAUSE))
        return True

    def first_text(self, text: str) -> str:
        self._rounds += 1
        name = str(self._rounds)
        if text:
            self._store.set(
                f"{name} of {self.rank}", text.encode(errors="backslashreplace").decode()
            )
            self._store.append(f"{name} speakers", f"{self.rank} ")
        self._arrive(name)
        if not self._await(name, seconds := self._store.timeout.total_seconds()):
            raise dist.DistError(
                f"lazyshard: rank {self.rank} has waited {seconds:.0f} s for the other ranks' "
                "parts of a background save. Check the disk, or give init_process_group a longer "
                "timeout."
            )
        if not self._store.check([f"{name} speakers"]):
            return ""
        speaker = min(map(int, self._store.get(f"{name} speakers").split()))
        return self._store.get(f"{name} of {speaker}").decode()

    def leave(self) -> None:
        """The store may live in the first rank, which must not exit until all know the outcome."""
        with contextlib.suppress(dist.DistError):
            self._arrive("left")
            if self.is_first:
                self._await("left", _FAREWELL)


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

    def wait(self) -> BaseException | None:
        if self._process != os.getpid():  # A forked child has no thread that would finish it.
            return None
        if not self.done():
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
        if (error := save.wait()) is None or save.was_seen:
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
