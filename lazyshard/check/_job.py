"""Runs a generator on ranks of its own, one `yield` at a time."""

import contextlib
import faulthandler
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from lazyshard import _compat
from lazyshard.check import _devices

Work = Callable[..., Iterator[Any]]

CPU = torch.device("cpu")
_DUMP_STACKS = signal.SIGUSR1
_context = multiprocessing.get_context("forkserver")


def preload() -> None:
    """Has the slow imports made once, for the ranks of every later job."""
    os.environ["OMP_NUM_THREADS"] = "1"
    _context.set_forkserver_preload([*_compat.SLOW_IMPORTS, "lazyshard"])


class Failed(Exception):
    """A rank raised, died or did not answer in time."""


class TimedOut(Failed):
    pass


class Job:
    """`enter_host(rank)`, if given, runs in each rank before it joins the group.

    A rank is a fork, which never runs exit handlers. In a `fresh` job it is a new interpreter.
    """

    def __init__(
        self,
        world: int,
        work: Work,
        *args: Any,
        device: torch.device = CPU,
        enter_host: Callable[[int], None] | None = None,
        fresh: bool = False,
    ) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="lazyshard-", ignore_cleanup_errors=True)
        self._pipes: list[Connection] = []
        self.ranks = []
        for rank in range(world):
            ours, theirs = _context.Pipe()
            arguments = theirs, self._folder.name, rank, fresh
            self.ranks.append(_context.Process(target=_start, args=arguments, daemon=True))
            self.ranks[-1].start()
            theirs.close()
            ours.send((rank, world, device, enter_host, work, args))
            self._pipes.append(ours)

    def advance(
        self,
        timeout: float = 600,
        while_waiting: Callable[[], None] | None = None,
        ranks: Iterable[int] | None = None,
    ) -> list[Any]:
        """What each rank yields next, or each of `ranks` if the others are to die.

        `while_waiting` is called about once a millisecond.
        """
        for pipe in self._pipes:
            with contextlib.suppress(ConnectionError):  # Receiving finds it out.
                pipe.send(None)
        wanted = range(len(self.ranks)) if ranks is None else list(ranks)
        pending: dict[Any, int] = {self._pipes[rank]: rank for rank in wanted}
        answers: dict[int, Any] = {}
        deadline = time.monotonic() + timeout
        while pending:
            if time.monotonic() > deadline:
                late = ", ".join(map(str, pending.values()))
                raise TimedOut(f"no answer in {timeout:g} s from rank {late}")
            for ready in wait(pending, 0.001 if while_waiting else 0.1):
                rank = pending.pop(ready)
                answers[rank] = self._receive(rank)
            if while_waiting:
                with contextlib.suppress(ProcessLookupError, FileNotFoundError):  # A rank died.
                    while_waiting()
        return [answers[rank] for rank in wanted]

    def _receive(self, rank: int) -> Any:
        try:
            answer = self._pipes[rank].recv()
        except (EOFError, ConnectionError):
            self.ranks[rank].join(5)
            raise Failed(f"rank {rank} died with status {self.ranks[rank].exitcode}") from None
        if isinstance(answer, Failed):
            raise answer
        return answer

    def finish(self, timeout: float) -> list[int | None]:
        """Lets the ranks exit, and returns their statuses. None is one that has not."""
        for pipe in self._pipes:
            pipe.close()
        deadline = time.monotonic() + timeout
        for process in self.ranks:
            process.join(max(0, deadline - time.monotonic()))
        return [process.exitcode for process in self.ranks]

    def outputs(self) -> list[str]:
        logs = (_log_of(self._folder.name, rank) for rank in range(len(self.ranks)))
        return [log.read_text("utf-8", "replace") if log.exists() else "" for log in logs]

    def dump_stacks(self) -> None:
        """Adds the stacks of each living rank's threads to its output."""
        for process in self.ranks:
            if process.pid is not None and process.is_alive():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process.pid, _DUMP_STACKS)
        time.sleep(1)

    def close(self) -> None:
        for process in self.ranks:
            process.kill()
        self.finish(10)
        self._folder.cleanup()

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _log_of(folder: str, rank: int) -> Path:
    return Path(folder, f"rank{rank}.log")


def _start(pipe: Connection, folder: str, rank: int, fresh: bool) -> None:
    with open(_log_of(folder, rank), "wb") as log:
        for descriptor in 1, 2:
            os.dup2(log.fileno(), descriptor)
    if fresh:
        os.set_inheritable(pipe.fileno(), True)
        os.environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        signal.signal(_DUMP_STACKS, signal.SIG_IGN)  # Until it has a handler again.
        source = f"import {__name__} as j; j._serve(j.Connection({pipe.fileno()}), {folder!r})"
        os.execv(sys.executable, [sys.executable, "-c", source])
    _serve(pipe, folder)


def _serve(pipe: Connection, folder: str) -> None:
    faulthandler.enable(2)
    faulthandler.register(_DUMP_STACKS, 2)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    steps = _steps(folder, *pipe.recv())
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            pipe.recv()
            pipe.send(next(steps))
    if dist.is_initialized():
        dist.destroy_process_group()


def _steps(
    folder: str,
    rank: int,
    world: int,
    device: torch.device,
    enter_host: Callable[[int], None] | None,
    work: Work,
    args: tuple[Any, ...],
) -> Iterator[Any]:
    try:
        backend = _devices.claim(device, rank, world)
        if enter_host:
            enter_host(rank)
        store = dist.FileStore(str(Path(folder, "store")), world)
        dist.init_process_group(backend, store=store, rank=rank, world_size=world)
        yield from work(*args)
    except Exception as error:
        traceback.print_exc()
        sys.stderr.flush()
        summary = " ".join(str(error).split())[:300]
        yield Failed(f"on rank {rank}, {type(error).__name__}: {summary}")
