"""Races data-parallel systems: step time, peak memory and loss.

Exits with 1 if lazyshard fails, or disagrees with DDP on the loss.
"""

import argparse
import dataclasses
import itertools
import math
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.systems import SYSTEMS, can_run
from benchmarks.workloads import SYNTHETIC, WORKLOADS, floor_mb
from lazyshard.check import _devices, _job
from lazyshard.check._race import Race, Result, as_table
from lazyshard.check._workload import Workload

Results = dict[str, Result]


def floor_on_a_rank(workload: Workload, world: int) -> Iterator[float]:
    """What autograd saves depends on the device's kernels."""
    yield floor_mb(workload, world)


def race_on(name: str, args: argparse.Namespace) -> list[Results]:
    """Each run's. Memory is measured in the last."""
    workload = WORKLOADS[name]
    workload = dataclasses.replace(workload, rounds=args.rounds or workload.rounds)
    systems = {system: SYSTEMS[system] for system in args.systems if can_run(system, name)}
    races = [Race(systems, workload, args.world, args.device) for _ in range(args.runs)]
    for race in () if args.only == "memory" else races:
        race.measure_time()
    title = f"{name}, {args.world} ranks on {args.device}"
    if args.only != "time":
        races[-1].measure_memory()
        with _job.Job(1, floor_on_a_rank, workload, args.world, device=args.device) as job:
            title += f"; memory floor {job.advance()[0]:.0f} MB"
    print(f"\n{title}")
    print(as_table(races[-1].results), flush=True)
    return [race.results for race in races]


def best_of(results: Results, *systems: str) -> float:
    steps = (results[system].seconds for system in systems if system in results)
    return min(itertools.chain(*steps), default=math.nan)


def show_ratios(runs: list[Results]) -> None:
    for slow, fast in (["fsdp1", "fsdp2"], "lazyshard-c10d"), (["lazyshard"], "ddp"):
        ratios = [best_of(results, *slow) / best_of(results, fast) for results in runs]
        if not any(map(math.isnan, ratios)):
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
            print(f"{' or '.join(slow)} / {fast}: {statistics.median(ratios):.2f} ({spread})")


def plot(races: dict[str, Results], path: Path) -> None:
    from matplotlib.figure import Figure

    columns = min(len(races), 4)
    rows = math.ceil(len(races) / columns)
    figure = Figure(figsize=(3 * columns, 3.2 * rows), layout="constrained")
    for axes, (name, results) in zip(
        figure.subplots(rows, columns, squeeze=False).flat, races.items()
    ):
        for system, result in results.items():
            index = list(SYSTEMS).index(system)
            axes.scatter(
                result.peak_mb,
                1e3 * min(result.seconds, default=math.nan),
                marker="*sPo^vD"[index],
                color=f"C{index}",
                s=70,
                label=system,
            )
        axes.set(title=name, xlabel="peak MB a rank", ylabel="best step, ms")
        axes.margins(0.15)
        axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(SYSTEMS)
    )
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
    parser.add_argument("--runs", type=int, default=1, help="gives the median ratio of so many")
    parser.add_argument("--only", choices=["time", "memory"])
    parser.add_argument(
        "--plot", type=Path, help="also draw time against memory, to this image file"
    )
    parser.add_argument("--device", default="cpu", help="ranks share it if there are too few")
    args = parser.parse_args()
    try:
        args.device = _devices.parse(args.device)
    except ValueError as error:
        parser.error(str(error))
    _job.preload()
    races = {}
    for name in args.workload:
        races[name] = race_on(name, args)
        show_ratios(races[name])
    if args.plot:
        plot({name: runs[-1] for name, runs in races.items()}, args.plot)
    return any(
        result.error or abs(result.loss / results.get("ddp", result).loss - 1) > 1e-3
        for results in itertools.chain(*races.values())
        for system, result in results.items()
        if system.startswith("lazyshard")
    )


if __name__ == "__main__":
    sys.exit(main())
