"""Races data-parallel systems for step time and peak memory.

All systems stay alive and take turns, round by round, so that only ratios within a run need to be
trusted.
"""

import contextlib
import dataclasses
import gc
import importlib
import math
import statistics
import time
from collections.abc import Iterator, Mapping

import torch
import torch.distributed as dist

import lazyshard
from lazyshard.check import _devices, _memory
from lazyshard.check._gpt import GPT
from lazyshard.check._job import CPU, Failed, Job, TimedOut
from lazyshard.check._systems import System
from lazyshard.check._workload import Workload


@dataclasses.dataclass
class Result:
    seconds: list[float] = dataclasses.field(default_factory=list)
    loss: float = math.nan
    peak_mb: float = math.nan
    error: str = ""
    crash: list[str] | None = None  # What each rank printed, if one raised or died.

    def fail(self, error: Failed, job: Job) -> None:
        self.error = str(error)
        self.crash = None if isinstance(error, TimedOut) else job.outputs()

    def figures(self) -> dict[str, float]:
        times = [1e3 * seconds for seconds in self.seconds] or [math.nan]
        best, median = min(times), statistics.median(times)
        return {"best_ms": best, "median_ms": median, "peak_mb": self.peak_mb, "loss": self.loss}


def as_table(results: Mapping[str, Result]) -> str:
    lines = [f"{'system':15}{'best ms':>10}{'median ms':>10}{'peak MB':>10}{'loss':>10}"]
    for system, result in results.items():
        cells = "{:10.1f}{:10.1f}{:10.1f}{:10.5f}".format(*result.figures().values())
        lines.append(f"{system:15}{cells.replace('nan', '  -')} {result.error}".rstrip())
    return "\n".join(lines)


def _timed_steps(system: System, workload: Workload) -> Iterator[list[tuple[float, float]]]:
    step = system.make_step(workload)
    for _ in range(workload.warmup):
        step()
    yield []
    while True:
        dist.all_reduce(torch.zeros(1))  # A barrier that needs no device.
        samples = []
        for _ in range(workload.steps):
            _devices.synchronize()
            start = time.perf_counter()
            loss = step()
            _devices.synchronize()
            samples.append((time.perf_counter() - start, loss))
        yield samples


def _steps_on_the_host(system: System, workload: Workload) -> Iterator[None]:
    _memory.free_at_once()
    importlib.import_module(system.package)  # The baseline includes the imports, the model's too.
    with torch.device("meta"):
        workload.model()
    if workload.is_compiled:  # And the compiler's.
        torch.compile(GPT(1, 64, 8, 4))(torch.zeros(1, 4, dtype=torch.long)).sum().backward()
    _memory.free_at_once()
    yield
    step = system.make_step(workload)
    gc.collect()
    _memory.free_at_once()
    yield
    step()
    step()  # The first with optimizer state in place.
    yield


def _steps_on_a_device(system: System, workload: Workload) -> Iterator[float]:
    step = system.make_step(workload)
    gc.collect()
    torch.accelerator.reset_peak_memory_stats()
    for _ in range(3):  # The third is the first that follows a plan and has optimizer state.
        step()
    peak = torch.accelerator.max_memory_allocated()
    if system.package == "lazyshard":  # Any tensor on the group tells of its arenas.
        witness = lazyshard.shard_tensor(torch.zeros(1, device=_devices.current()))
        peak += lazyshard.stats(witness).arena_bytes
    yield peak / _memory.MB


@dataclasses.dataclass
class Race:
    """A system that fails has that in its result, and the others go on."""

    systems: Mapping[str, System]
    workload: Workload
    world: int
    device: torch.device = CPU
    timeout: float = 600

    def __post_init__(self) -> None:
        self.results = {name: Result() for name in self.systems}

    def measure_time(self) -> None:
        with contextlib.ExitStack() as stack:
            jobs = {
                name: stack.enter_context(
                    Job(self.world, _timed_steps, system, self.workload, device=self.device)
                )
                for name, system in self.systems.items()
            }
            for turn in range(self.workload.rounds + 1):  # The first builds and warms up.
                for name in list(jobs)[:: -1 if turn % 2 else 1]:
                    result = self.results[name]
                    try:
                        for ranks in zip(*jobs[name].advance(self.timeout)):
                            seconds, result.loss = map(statistics.mean, zip(*ranks))
                            result.seconds.append(seconds)
                    except Failed as error:
                        result.fail(error, jobs[name])
                        jobs.pop(name).close()

    def measure_memory(self) -> None:
        """On an accelerator, it is what torch's allocator has handed out, and the arenas."""
        on_host = self.device.type == "cpu"
        steps = _steps_on_the_host if on_host else _steps_on_a_device
        for name, result in self.results.items():
            if result.error:
                continue
            system = self.systems[name]
            with Job(self.world, steps, system, self.workload, device=self.device) as job:
                try:
                    if on_host:
                        result.peak_mb = _memory.peak_of(job, timeout=self.timeout)
                    else:
                        result.peak_mb = max(job.advance(self.timeout))
                except Failed as error:
                    result.fail(error, job)
