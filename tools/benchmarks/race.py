"""Races data-parallel systems: step time, peak memory and loss.

All systems stay alive and take turns, round by round, so that only ratios within a run need to be
trusted. Exits with 1 if lazyshard fails, or disagrees with DDP on the loss.
"""

import argparse
import contextlib
import dataclasses
import math
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch.distributed as dist

from benchmarks import memory
from benchmarks.job import Failed, Job
from benchmarks.systems import SYSTEMS, make_step
from benchmarks.workloads import SYNTHETIC, WORKLOADS, Workload


@dataclasses.dataclass
class Result:
    seconds: list[float] = dataclasses.field(default_factory=list)
    loss: float = math.nan
    peak_mb: float = math.nan
    error: str = ""


def timed_steps(system: str, workload: Workload) -> Iterator[list[tuple[float, float]]]:
    step = make_step(system, workload)
    for _ in range(workload.warmup):
        step()
    yield []
    while True:
        dist.barrier()
        samples = []
        for _ in range(workload.steps):
            start = time.perf_counter()
            loss = step()
            samples.append((time.perf_counter() - start, loss))
        yield samples


def measure_time(results: dict[str, Result], workload: Workload, world: int) -> None:
    with contextlib.ExitStack() as stack:
        jobs = {
            system: stack.enter_context(Job(world, timed_steps, system, workload))
            for system in results
        }
        for turn in range(workload.rounds + 1):  # The first builds and warms up.
            for system in list(jobs)[:: -1 if turn % 2 else 1]:
                try:
                    for ranks in zip(*jobs[system].advance(timeout=120)):
                        seconds, results[system].loss = map(statistics.mean, zip(*ranks))
                        results[system].seconds.append(seconds)
                except Failed as error:
                    results[system].error = str(error)
                    jobs.pop(system).close()


def race(name: str, args: argparse.Namespace) -> dict[str, Result]:
    workload = WORKLOADS[name]
    workload = dataclasses.replace(workload, rounds=args.rounds or workload.rounds)
    results = {system: Result() for system in args.systems}
    if args.only != "memory":
        measure_time(results, workload, args.world)
    floor = memory.floor_mb(workload, args.world)
    print(f"\n{name}, {args.world} ranks; memory floor {floor:.0f} MB")
    print(f"{'system':15}{'best ms':>10}{'median ms':>10}{'peak MB':>10}{'loss':>10}")
    for system, result in results.items():
        if args.only != "time" and not result.error:
            try:
                result.peak_mb = memory.peak_mb(system, workload, args.world)
            except Failed as error:
                result.error = str(error)
        times = [1e3 * seconds for seconds in result.seconds] or [math.nan]
        cells = f"{min(times):10.1f}{statistics.median(times):10.1f}"
        cells += f"{result.peak_mb:10.1f}{result.loss:10.5f}"
        print(f"{system:15}{cells.replace('nan', '  -')} {result.error}", flush=True)
    return results


def plot(races: dict[str, dict[str, Result]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3 * len(races), 3.4), layout="constrained")
    for axes, (name, results) in zip(
        figure.subplots(1, len(races), squeeze=False)[0], races.items()
    ):
        for (system, result), marker in zip(results.items(), "os^vD*P"):
            axes.scatter(
                result.peak_mb,
                1e3 * min(result.seconds, default=math.nan),
                marker=marker,
                s=70,
                label=system,
            )
        axes.set(title=name, xlabel="peak MB a rank", ylabel="best step, ms")
        axes.margins(0.15)
        axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(SYSTEMS))
    figure.savefig(path, dpi=90)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, default=list(SYNTHETIC))
    parser.add_argument(
        "--systems",
        nargs="+",
        choices=SYSTEMS,
        default=[s for s in SYSTEMS if s not in ("local", "zero3")],
    )
    parser.add_argument("--world", type=int, default=2)
    parser.add_argument("--rounds", type=int, help="in place of the workload's own number")
    parser.add_argument("--only", choices=["time", "memory"])
    parser.add_argument(
        "--plot", type=Path, help="also draw time against memory, to this image file"
    )
    args = parser.parse_args()
    races = {name: race(name, args) for name in args.workload}
    if args.plot:
        plot(races, args.plot)
    return any(
        result.error or abs(result.loss / results.get("ddp", result).loss - 1) > 1e-3
        for results in races.values()
        for system, result in results.items()
        if system.startswith("lazyshard")
    )


if __name__ == "__main__":
    sys.exit(main())
