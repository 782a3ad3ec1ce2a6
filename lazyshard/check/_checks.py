"""The checks. Each gets ranks of its own, so that a hang or a crash costs that check alone."""

import dataclasses
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from lazyshard.check import _programs
from lazyshard.check._job import Failed, Job, Work

_IMPORT_SECONDS = 120  # For ranks that have yet to import torch, perhaps over a network.


@dataclasses.dataclass
class Outcome:
    name: str
    status: str  # "ok", "failed" or "skipped".
    detail: str
    seconds: float = 0
    outputs: list[str] = dataclasses.field(default_factory=list)  # Each rank's, after a failure.


class _FailedWithOutputs(Failed):
    def __init__(self, problem: str, outputs: list[str]) -> None:
        super().__init__(problem)
        self.outputs = outputs


class _Skipped(Exception):
    pass


@dataclasses.dataclass
class Checker:
    world: int
    device: torch.device
    timeout: float
    transport: dict[str, str] | None = None  # Known once that check has passed.

    def run(self, name: str) -> Outcome:
        start = time.monotonic()
        try:
            outcome = Outcome(name, "ok", CHECKS[name](self))
        except _FailedWithOutputs as error:
            outcome = Outcome(name, "failed", str(error), outputs=error.outputs)
        except _Skipped as reason:
            outcome = Outcome(name, "skipped", str(reason))
        outcome.seconds = round(time.monotonic() - start, 1)
        return outcome

    @contextmanager
    def job(self, work: Work, *args: Any, fresh: bool = False) -> Iterator[Job]:
        with Job(self.world, work, *args, device=self.device, fresh=fresh) as job:
            try:
                yield job
            except Failed as error:
                job.dump_stacks()
                raise _FailedWithOutputs(str(error), job.outputs()) from None

    def need_peers(self) -> None:
        if self.world == 1:
            raise _Skipped("it takes two ranks or more")


def _transport(checker: Checker) -> str:
    with checker.job(_programs.choose_transport) as job:
        name, reason = job.advance(checker.timeout)[0]
    checker.transport = {"name": name, "reason": reason}
    return f"auto picks {name}, since {reason}"


def _against_ddp(what: str, work: Work, *args: Any, checker: Checker) -> str:
    with checker.job(work, *args) as job:
        return f"{what}: within {max(job.advance(checker.timeout)):.1g} of DDP"


def _training(what: str, dtype: torch.dtype, autocast: bool, checker: Checker) -> str:
    return _against_ddp(what, _programs.train, dtype, autocast, checker=checker)


def _with_peers(what: str, work: Work, checker: Checker) -> str:
    checker.need_peers()
    return _against_ddp(what, work, checker=checker)


def _checkpoint(checker: Checker) -> str:
    with tempfile.TemporaryDirectory(prefix="lazyshard-", ignore_cleanup_errors=True) as folder:
        return _against_ddp("saved, loaded and resumed", _programs.resume, folder, checker=checker)


def _killed_rank(checker: Checker) -> str:
    checker.need_peers()
    with checker.job(_programs.lose_a_rank) as job:
        job.advance(checker.timeout)
        seconds = job.advance(checker.timeout, ranks=range(checker.world - 1))
    return f"every other rank names it within {max(seconds):.1f} s"


def _clean_exit(checker: Checker) -> str:
    with checker.job(_programs.leave_work_behind, fresh=True) as job:
        job.advance(checker.timeout + _IMPORT_SECONDS)
        for rank, status in enumerate(job.finish(checker.timeout)):
            if status is None:
                raise Failed(f"rank {rank} has not exited after {checker.timeout:g} s")
            if status != 0:
                raise Failed(f"rank {rank} exits with status {status}")
        for rank, output in enumerate(job.outputs()):
            if "lazyshard:" in output:  # The exit handshake can only print its errors.
                raise Failed(f"rank {rank} reports an error as it exits")
    return "every rank exits with status 0 and no error"


CHECKS: dict[str, Callable[[Checker], str]] = {
    "transport": _transport,
    "float32": partial(_training, "losses, gradients and weights", torch.float32, False),
    "bfloat16": partial(_training, "with bfloat16 weights", torch.bfloat16, False),
    "autocast": partial(_training, "under bfloat16 autocast", torch.float32, True),
    "lone-read": partial(_with_peers, "one rank reads, the rest wait", _programs.read_alone),
    "late-rank": partial(
        _with_peers, f"one rank is {_programs.LATE_SECONDS} s late, twice", _programs.come_late
    ),
    "c10d": partial(_with_peers, "float32 and those two over c10d", _programs.fall_back),
    "checkpoint": _checkpoint,
    "killed-rank": _killed_rank,
    "clean-exit": _clean_exit,
}
