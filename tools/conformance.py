"""Runs in full the checks of which the tests run a seeded part.

python tools/conformance.py ops        # every op_db sample, on two ranks
python tools/conformance.py units      # the same, with the operands in the planned units of a model
python tools/conformance.py modules    # every module_db sample, forward and gradients
python tools/conformance.py programs   # 2,000 random programs, on 2 to 4 ranks and each transport
python tools/conformance.py wild       # 5,000 in which the ranks' values may differ
"""

import argparse
import itertools
import sys
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from dispatch.samples import check_modules, check_ops, check_ops_on_units
from ranks import TRANSPORTS, Ranks
from runtime.programs import check_programs
from runtime.wild_programs import judge_wild_programs

SAMPLES = {"ops": check_ops, "units": check_ops_on_units, "modules": check_modules}
HOUR = 3600
GOOD = {"match"}


def run_samples(check: Callable[..., Any], transport: str) -> bool:
    with Ranks(2) as ranks:
        reports = ranks.run(check, (0, 1), None, transport=transport, seconds=2 * HOUR)
    passed = True
    for rank, report in enumerate(reports):
        for name, (verdict, detail, _) in report.items():
            if verdict != "match" and (rank == 0 or reports[0][name][0] != verdict):
                print(f"rank {rank}: {name}: {verdict}: {detail}")
        entries = Counter(verdict for verdict, _, _ in report.values())
        samples = Counter(verdict for _, _, verdicts in report.values() for verdict in verdicts)
        print(f"rank {rank}: entries {dict(entries)}, samples {dict(samples)}")
        passed &= entries["wrong"] == 0 and entries["match"] >= 0.99 * entries.total()
    return passed


def run_programs(count: int) -> bool:
    settings = list(itertools.product([2, 3, 4], TRANSPORTS))

    def run_share(index: int) -> None:
        size, transport = settings[index]
        seeds = range(count * index // len(settings), count * (index + 1) // len(settings))
        with Ranks(size) as ranks:
            compared = sum(ranks.run(check_programs, seeds, transport=transport, seconds=HOUR))
        print(f"{size} ranks, {transport}: {len(seeds)} programs, {compared} values", flush=True)

    with ThreadPoolExecutor(len(TRANSPORTS)) as pool:  # The programs mostly sleep.
        list(pool.map(run_share, reversed(range(len(settings)))))
    print("all match")
    return True


def run_wild_programs(count: int) -> bool:
    settings = list(itertools.product([2, 3, 4], TRANSPORTS))
    share = 50  # For one set of ranks, which keep the group of each program that raises.

    def run_share(start: int) -> Counter[str]:
        size, transport = settings[start // share % len(settings)]
        seeds = range(start, min(start + share, count))
        with Ranks(size) as ranks:
            reports = ranks.run(judge_wild_programs, seeds, transport=transport, seconds=HOUR)
        worst = {
            seed: max((report[seed] for report in reports), key=lambda v: v not in GOOD)
            for seed in seeds
        }
        for seed, verdict in worst.items():
            if verdict not in GOOD:
                print(f"seed {seed}, {size} ranks, {transport}: {verdict}", flush=True)
        return Counter(verdict.partition(":")[0] for verdict in worst.values())

    with ThreadPoolExecutor(len(TRANSPORTS)) as pool:
        total = sum(pool.map(run_share, range(0, count, share)), Counter[str]())
    print(dict(total))
    return total.keys() <= GOOD


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=[*SAMPLES, "programs", "wild"])
    parser.add_argument(
        "--transport", choices=TRANSPORTS, default="c10d", help="for torch's samples"
    )
    parser.add_argument("--count", type=int, help="how many programs")
    args = parser.parse_args()
    if args.what == "programs":
        return not run_programs(args.count or 2000)
    if args.what == "wild":
        return not run_wild_programs(args.count or 5000)
    return not run_samples(SAMPLES[args.what], args.transport)


if __name__ == "__main__":
    sys.exit(main())
