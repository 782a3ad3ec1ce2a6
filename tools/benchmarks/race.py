"""Races data-parallel systems: step time, peak memory and loss.

Exits with 1 if lazyshard fails, or disagrees with DDP on the loss.
"""

import argparse
import dataclasses
import math
import sys
from pathlib import Path

from benchmarks.systems import SYSTEMS
from benchmarks.workloads import SYNTHETIC, WORKLOADS, floor_mb
from lazyshard.check import _devices
from lazyshard.check._race import Race, Result, as_table


def race_on(name: str, args: argparse.Namespace) -> dict[str, Result]:
    workload = WORKLOADS[name]
    workload = dataclasses.replace(workload, rounds=args.rounds or workload.rounds)
    race = Race({name: SYSTEMS[name] for name in args.systems}, workload, args.world, args.device)
    if args.only != "memory":
        race.measure_time()
    if args.only != "time":
        race.measure_memory()
    floor = floor_mb(workload, args.world)
    print(f"\n{name}, {args.world} ranks on {args.device}; memory floor {floor:.0f} MB")
    print(as_table(race.results), flush=True)
    return race.results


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
    parser.add_argument("--device", default="cpu", help="ranks share it if there are too few")
    args = parser.parse_args()
    try:
        args.device = _devices.parse(args.device)
    except ValueError as error:
        parser.error(str(error))
    races = {name: race_on(name, args) for name in args.workload}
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
