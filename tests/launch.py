"""Runs whole programs."""

import contextlib
import io
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).resolve().parents[1]


def run(*command, seconds=300, **options):
    """The output of a command that must succeed."""
    done = subprocess.run(
        [*map(str, command)], capture_output=True, text=True, timeout=seconds, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_example(name, *arguments):
    """What it prints, in this process. Not as `__main__`, which would end the process group."""
    path = str(ROOT / "examples" / f"{name}.py")
    with (
        mock.patch.object(sys, "argv", [path, *map(str, arguments)]),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        runpy.run_path(path)["main"]()
    return output.getvalue()


def torchrun(size, *arguments, **options):
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"
    return run(sys.executable, *launcher, "--nproc-per-node", size, *arguments, **options)


def start_ranks(size, source, device="cpu"):
    """Runs a script on ranks that no launcher would kill. Returns each one's status and output."""
    with tempfile.TemporaryDirectory() as folder:
        prologue = f"""
import os, sys, time, torch, torch.distributed as dist, lazyshard
from lazyshard.check import _devices
if {device!r} == "sim":
    sys.path.append({str(ROOT / "tests")!r})
    __import__("sim").install()
rank = int(os.environ["RANK"])
backend, device = _devices.claim(torch.device({device!r}), rank, {size}), _devices.current()
store = "file://{folder}/store"
dist.init_process_group(backend, init_method=store, rank=rank, world_size={size})
"""
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        processes = [
            subprocess.Popen(
                [sys.executable, "-c", prologue + source],
                env=os.environ | {"RANK": str(rank)},
                **options,
            )
            for rank in range(size)
        ]
        try:
            outputs = [process.communicate(timeout=90)[0] for process in processes]
        finally:
            for process in processes:
                process.kill()
        return [(process.returncode, output) for process, output in zip(processes, outputs)]
