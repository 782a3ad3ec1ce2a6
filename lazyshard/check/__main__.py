"""Checks that lazyshard works on this machine, and races it against DDP and FSDP2.

It starts its own ranks and downloads nothing. Paste its output into a bug report. The exit status
is 1 if a check fails, whatever the race says.
"""

import argparse
import math
import sys

from lazyshard import _library
from lazyshard.check._report import Report

_MOST_RANKS = 64


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m lazyshard.check", description=__doc__)
    add = parser.add_argument
    add("--ranks", type=int, metavar="N", help="by default one for each GPU, from 2 up to 8")
    add("--device", metavar="D", help="cpu, cuda, or cuda:1 for all ranks; by default the best")
    add("--json", action="store_true", help="print one JSON object in place of the text")
    add("--only", nargs="+", metavar="NAME", help="run these checks alone; `race` is the race")
    add("--timeout", type=float, default=60, metavar="S", help="seconds for each check (60)")
    return parser


def main(argv: list[str] | None = None) -> int:
    parser = _make_parser()
    args = parser.parse_args(argv)
    if args.ranks is not None and not 1 <= args.ranks <= _MOST_RANKS:
        parser.error(f"--ranks must be from 1 to {_MOST_RANKS}.")
    if not 0 < args.timeout < math.inf:
        parser.error("--timeout must be a positive number of seconds.")
    report = Report(args.json)
    try:
        _library.Target()
        from lazyshard.check import _run  # It needs torch, which is now known to be there.

        try:
            _run.settle_arguments(args)
        except ValueError as error:
            parser.error(str(error))
        _run.describe_machine(args, report)
        prefix = _library.find_prefix()
        _library.load(prefix)
    except _library.BuildError as error:
        report.add_check("build", "failed", str(error))
        return report.finish()
    library, cuda = str(prefix / _library.LIBRARY), _library.describe_cuda(prefix)
    build = {"library": library, "cuda": cuda.startswith("on"), "cuda_detail": cuda}
    report.add_fact("build", build, f"CUDA is {cuda}\n{'':10}{library}")
    _run.run_checks(args, report)
    return report.finish()


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
