"""Runs a script or a module with its DistributedDataParallel replaced by lazyshard's.

torchrun --nproc-per-node 8 -m lazyshard [options] train.py [its arguments]
accelerate launch -m lazyshard [options] train.py [its arguments]
"""

import argparse
import datetime
import importlib.util
import os
import runpy
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from lazyshard._core import groups
from lazyshard._launcher import report
from lazyshard._launcher.job import Job
from lazyshard._module import options
from lazyshard._module.precision import MixedPrecision

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_DTYPES |= {str(dtype).removeprefix("torch."): dtype for dtype in _DTYPES.values()}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m lazyshard",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )

    def add(name: str, text: str, **settings: Any) -> None:
        names = dict.fromkeys([f"--{name}", f"--{name.replace('-', '_')}"])
        parser.add_argument(*names, help=text, **settings)

    dtype: dict[str, Any] = dict(choices=_DTYPES, type=str.lower, metavar="DTYPE")
    add("strategy", "full_shard, shard_grad_op or no_shard", default="full_shard")
    add(
        "shard-size",
        "shard over groups of N ranks, which are copies of one another",
        type=int,
        metavar="N",
    )
    add("mixed-precision", "what parameters are gathered and used in: bf16 or fp16", **dtype)
    add("reduce-dtype", "what gradients travel in", **dtype)
    add("buffer-dtype", "what floating-point buffers are converted to", **dtype)
    add("cpu-offload", "keep shards and the optimizer's step on the host", action="store_true")
    add("transport", "auto, c10d, shm or peer", default="auto")
    add("max-gathered-bytes", "the most that stays gathered", type=int, metavar="BYTES")
    add("timeout", "the longest that a rank waits for another", type=float, metavar="SECONDS")
    add(
        "from-pretrained",
        "shard Transformers' models as they load; every rank must load each",
        action="store_true",
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module")
    parser.add_argument("program", help="a script, or with -m a module")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the program's own")
    return parser


def _options_in(args: argparse.Namespace) -> dict[str, Any]:
    """Raises now for what `shard` would refuse once the data has been loaded."""
    names = args.mixed_precision, args.reduce_dtype, args.buffer_dtype
    chosen = dict(
        strategy=args.strategy,
        mixed_precision=MixedPrecision(*(_DTYPES.get(name) for name in names)),
        cpu_offload=args.cpu_offload,
        specs=None,
        transport=args.transport,
        max_gathered_bytes=args.max_gathered_bytes,
        timeout=None if args.timeout is None else datetime.timedelta(seconds=args.timeout),
    )
    if args.shard_size is not None and args.shard_size < 1:
        raise ValueError(f"--shard-size must be 1 or more, not {args.shard_size}.")
    column = "replicas" if args.shard_size else ""
    options.parse(groups.Grid([[0]], ("", [0]), (column, [0])), *chosen.values())
    return chosen


def _is_there(args: argparse.Namespace) -> bool:
    if args.is_module:
        return (
            bool(args.program)
            and importlib.util.find_spec(args.program.partition(".")[0]) is not None
        )
    return Path(args.program).exists()


def main() -> None:
    parser = _parser()
    words = sys.argv[1:]
    args = parser.parse_args(words)
    try:
        chosen = _options_in(args)
    except (ValueError, OverflowError) as error:
        parser.error(str(error).removeprefix("lazyshard: "))
    if not _is_there(args):
        parser.error(f"there is no {'module' if args.is_module else 'script'} {args.program!r}.")
    # argparse drops a first "--" of the program's.
    first = len(words) - len(args.arguments)
    first -= words[first - 1] == "--"
    flags = [word for word in words[: first - 1] if word not in ("-m", "--")]
    is_first = all(os.environ.get(name, "0") == "0" for name in ("RANK", "LOCAL_RANK", "NODE_RANK"))
    with tempfile.TemporaryDirectory(prefix="lazyshard-") as folder:
        job = Job(chosen, args.shard_size, args.from_pretrained, flags, Path(folder, "report"))
        job.install()
        sys.argv = [args.program, *words[first:]]
        try:
            if args.is_module:
                runpy.run_module(args.program, run_name="__main__", alter_sys=True)
            else:
                sys.path[0] = str(Path(args.program).resolve().parent)
                runpy.run_path(os.path.abspath(args.program), run_name="__main__")
        except SystemExit as end:
            if is_first and not end.code:
                report.print_from(job.report)
            raise
        if is_first:
            report.print_from(job.report)
