"""Runs a script as torchrun would, with torch.accelerator pointing at the simulated device.

A race, a hang or a misused communicator fails the run, even if the script swallows the error.
"""

import argparse
import os
import runpy
import sys
from pathlib import Path

import torch


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tools/simulate", description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument(
        "--patience",
        type=float,
        metavar="SECONDS",
        help="how long the host may wait for a collective before that counts as a hang",
    )
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("script", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    if args.ranks < 1 or not (args.patience is None or 0 < args.patience < 1e6):
        parser.error("--ranks must be 1 or more, and --patience between 0 and a million.")
    if not args.script.is_file():
        parser.error(f"there is no script at {args.script}.")
    return args


def run_rank(args: argparse.Namespace) -> None:
    sys.path[0] = str(Path(__file__).resolve().parents[1] / "tests")
    import sim

    sim.install()
    sys.path[0] = str(args.script.resolve().parent)
    sys.argv = [str(args.script), *args.arguments]
    os.environ["LOCAL_RANK"] = "0"  # Each process has a device to itself.
    torch.ops.sim.set_patience(args.patience or sim.PATIENCE)
    try:
        runpy.run_path(str(args.script), run_name="__main__")
        torch.accelerator.synchronize()
    finally:
        costs = (f"{count:,} {name.replace('_', ' ')}" for name, count in sim.counts().items())
        sys.stderr.write(f"rank {os.environ['RANK']}: {', '.join(costs)}\n")


def main() -> None:
    args = parse_arguments()
    if args.as_rank:
        run_rank(args)
        return
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    launcher += ["--local-addr", "127.0.0.1", "--nproc-per-node", str(args.ranks), "--"]
    os.execv(sys.executable, [*launcher, __file__, "--as-rank", *sys.argv[1:]])


if __name__ == "__main__":
    main()
