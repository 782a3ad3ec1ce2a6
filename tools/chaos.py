"""Trains under torchrun while ranks are killed and delayed at random, resuming from checkpoints.

    python tools/chaos.py --runs 200

Every run must end, and on the very weights of an undisturbed one. torchrun forks its workers from
this process, which saves importing torch for each of them.
"""

import argparse
import itertools
import logging
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

os.environ["OMP_NUM_THREADS"] = "1"
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

import torch
import torch._dynamo  # Optimizers import it, so the workers would.
import torch.distributed as dist
import torch.distributed.checkpoint
import torch.distributed.run
from torch import nn

import lazyshard

STEPS, MOST_KILLS, SECONDS = 6, 2, 120
SETTINGS = list(itertools.product([2, 3], ["c10d", "shm"]))


class Mischief:
    """Counts the moments at which something may happen: layers, gradients and changes to files."""

    def __init__(self, seed: int, attempt: int) -> None:
        together = random.Random(f"{seed} {attempt}")
        kills = seed >= 0 and attempt < 1 + seed % MOST_KILLS
        self.is_victim = kills and together.randrange(dist.get_world_size()) == dist.get_rank()
        self.kind = together.choice(["module", "gradient", "file", "file", "timer"])
        self.countdown = together.randrange(1, 30)
        self.alone = random.Random(f"{seed} {attempt} {dist.get_rank()}")
        self.delays = seed >= 0
        if self.is_victim and self.kind == "timer":  # Anywhere, inside lazyshard too.
            signal.setitimer(signal.ITIMER_REAL, together.uniform(0.001, 0.4))

    def moment(self, kind: str) -> None:
        if self.delays and self.alone.random() < 0.02:
            time.sleep(self.alone.choice([0.002, 0.03, 0.1]))
        self.countdown -= kind == self.kind
        if self.is_victim and self.countdown == 0:
            os.kill(os.getpid(), signal.SIGKILL)

    def audit(self, event: str, args: Any) -> None:
        if event in ("os.rename", "os.remove", "os.mkdir") or (
            event == "open" and "w" in str(args[1])
        ):
            self.moment("file")

    def after_module(self, _module: nn.Module, _inputs: Any, output: torch.Tensor) -> None:
        self.moment("module")
        output.register_hook(lambda _: self.moment("gradient"))


def train(seed: int, transport: str, folder: Path) -> None:
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    store = f"file://{folder}/store{attempt}"
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=size)
    (folder / f"attempt {attempt}").touch()
    mischief = Mischief(seed, attempt)
    sys.addaudithook(mischief.audit)

    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(24, 24) for _ in range(5)))
    model.register_buffer("steps", torch.tensor(0))
    for layer in model:
        layer.register_forward_hook(mischief.after_module)
    lazyshard.shard(model, transport=transport)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    if (folder / "checkpoint/.metadata").exists():
        lazyshard.load(folder / "checkpoint", model, optimizer)
    for step in range(int(model.get_buffer("steps")), STEPS):
        x = torch.randn(4, 24, generator=torch.Generator().manual_seed(100 * step + rank))
        (model(x) - x).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        if model.get_buffer("steps").add_(1) % 2 == 0:
            lazyshard.save(folder / "checkpoint", model, optimizer)
    if rank == 0:
        torch.save(model.state_dict(), folder / "result.pt")
    signal.setitimer(signal.ITIMER_REAL, 0)


def launch(seed: int, size: int, transport: str) -> tuple[dict[str, torch.Tensor], int]:
    """The final weights, and how many restarts it took. A negative seed disturbs nothing."""
    with tempfile.TemporaryDirectory() as folder:
        if (launcher := os.fork()) == 0:
            os.setsid()
            log = os.open(Path(folder, "log"), os.O_WRONLY | os.O_CREAT)
            os.dup2(log, sys.stderr.fileno())
            flags = f"--standalone --local-addr 127.0.0.1 --nproc-per-node {size} --max-restarts "
            flags += f"{MOST_KILLS} --monitor-interval 0.05 --start-method fork --run-path"
            worker = __file__, "--worker", str(seed), transport, folder
            try:
                torch.distributed.run.main([*flags.split(), *worker])
            except BaseException:
                logging.exception("torchrun failed")
                os._exit(1)
            os._exit(0)
        deadline = time.monotonic() + SECONDS
        while not (ended := os.waitpid(launcher, os.WNOHANG))[0]:
            if time.monotonic() > deadline:
                os.killpg(launcher, signal.SIGKILL)
                raise subprocess.TimeoutExpired(f"seed {seed}", SECONDS)
            time.sleep(0.02)
        if ended[1] != 0:
            sys.exit(f"seed {seed} failed:\n{Path(folder, 'log').read_text()}")
        attempts = {path.name for path in Path(folder).glob("attempt*")}
        return torch.load(Path(folder, "result.pt")), len(attempts) - 1


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--worker", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        seed, transport, folder = args.worker
        train(int(seed), transport, Path(folder))
        return
    undisturbed: dict[tuple[int, str], dict[str, torch.Tensor]] = {}
    restarts = 0
    for seed in range(args.first_seed, args.first_seed + args.runs):
        setting = SETTINGS[seed // MOST_KILLS % len(SETTINGS)]
        if setting not in undisturbed:
            undisturbed[setting] = launch(-1, *setting)[0]
        weights, count = launch(seed, *setting)
        torch.testing.assert_close(
            weights, undisturbed[setting], rtol=0, atol=0, msg=f"seed {seed}"
        )
        restarts += count
    print(f"{args.runs} runs with {restarts} restarts all ended on the undisturbed weights")


if __name__ == "__main__":
    main()
