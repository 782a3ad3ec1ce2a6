"""Runs a generator on real gloo ranks, one `yield` at a time."""

import contextlib
import multiprocessing
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any

os.environ["OMP_NUM_THREADS"] = "1"
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

import torch
import torch.distributed as dist

Work = Callable[..., Iterator[Any]]


class Failed(Exception):
    """A rank raised, died or did not answer in time."""


class Job:
    """`enter_host(rank)`, if given, runs in each rank before it joins the group."""

    def __init__(
        self, world: int, work: Work, *args: Any, enter_host: Callable[[int], None] | None = None
    ) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp"])
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, self.ranks = [], []
        for rank in range(world):
            ours, theirs = context.Pipe()
            arguments = theirs, self.folder.name, rank, world, enter_host, work, args
            self.ranks.append(context.Process(target=_serve, args=arguments, daemon=True))
            self.ranks[-1].start()
            theirs.close()
            self.pipes.append(ours)

    def advance(
        self, timeout: float = 600, while_waiting: Callable[[], None] | None = None
    ) -> list[Any]:
        """What each rank yields next. `while_waiting` is called about once a millisecond."""
        answers: dict[Any, Any] = {}
        deadline = time.monotonic() + timeout
        try:
            for pipe in self.pipes:
                pipe.send(None)
            while pending := [pipe for pipe in self.pipes if pipe not in answers]:
                if time.monotonic() > deadline:
                    raise Failed(f"no answer in {timeout} s")
                for ready in wait(pending, 0.001 if while_waiting else 1):
                    assert isinstance(ready, Connection)
                    answers[ready] = ready.recv()
                    if isinstance(answers[ready], Failed):
                        raise answers[ready]
                if while_waiting:
                    while_waiting()
        except (EOFError, ConnectionError, ProcessLookupError, FileNotFoundError):
            raise Failed("a rank died") from None
        return [answers[pipe] for pipe in self.pipes]

    def close(self) -> None:
        for pipe in self.pipes:
            pipe.close()
        for process in self.ranks:
            process.join(2)
            process.kill()
            process.join()
        self.folder.cleanup()

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _serve(
    pipe: Connection,
    folder: str,
    rank: int,
    world: int,
    enter_host: Callable[[int], None] | None,
    work: Work,
    args: tuple[Any, ...],
) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    if enter_host:
        enter_host(rank)
    dist.init_process_group(
        "gloo", init_method=f"file://{folder}/store", rank=rank, world_size=world
    )
    steps = work(*args)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            pipe.recv()
            try:
                answer = next(steps)
            except Exception as error:
                answer = Failed(f"{type(error).__name__}: {' '.join(str(error).split())[:200]}")
            pipe.send(answer)
    dist.destroy_process_group()
