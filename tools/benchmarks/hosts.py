"""Trains across hosts in network namespaces, joined by links with delay.

Needs root, iproute2, vde-switch and vde-wirefilter. Traffic stays among its own namespaces.

To see how much communication is hidden, each layer also sleeps, as a host does while its
accelerator computes. A step's exposed communication is its time less that of the unsharded model on
one rank. C is that without the sleep. The hidden share is the part of C that the sleep takes away.
Last, it cuts a link and prints what each rank says.
"""

import argparse
import contextlib
import ctypes
import functools
import itertools
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import lazyshard
from lazyshard.check._job import Job

WIDTH = 128
LAYERS = 12, 48
COMPUTE = 2, 4, 8  # The sleep over C.


def ip(command: str) -> None:
    subprocess.run(["ip", *command.split()], check=True)


@contextlib.contextmanager
def network(prefix: str, hosts: int, delay_ms: float) -> Iterator[None]:
    """Each host's tap reaches a bridge through a filter that delays both directions."""
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        hub = f"{prefix}-hub"

        def start(*command: str) -> None:
            quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            process = subprocess.Popen(
                ["ip", "netns", "exec", hub, *command], stdin=subprocess.PIPE, **quiet
            )
            stack.callback(process.wait)
            stack.callback(process.kill)

        for name in (hub, *(f"{prefix}-{host}" for host in range(hosts))):
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        ip(f"-n {hub} link add bridge0 up type bridge")
        for host in range(hosts):
            socket = Path(folder, str(host))
            for tap in f"near{host}", f"far{host}":
                ip(f"-n {hub} tuntap add {tap} mode tap")
            ip(f"-n {hub} link set far{host} master bridge0 up")
            start("vde_switch", "--hub", "--tap", f"near{host}", "--sock", str(socket))
            time.sleep(0.5)
            start("wirefilter", "-v", f"{socket}:tap://far{host}", "-d", str(delay_ms))
            ip(f"-n {hub} link set near{host} netns {prefix}-{host}")
            ip(f"-n {prefix}-{host} address add 10.77.0.{host + 1}/24 dev near{host}")
            ip(f"-n {prefix}-{host} link set near{host} up")
            ip(f"-n {prefix}-{host} link set lo up")
        yield


def enter_host(prefix: str, rank: int) -> None:
    with open(f"/run/netns/{prefix}-{rank}") as namespace:
        if ctypes.CDLL(None).setns(namespace.fileno(), 0) != 0:
            raise OSError(f"cannot enter the namespace of host {rank}")
    os.environ["GLOO_SOCKET_IFNAME"] = f"near{rank}"


class Trainer:
    def __init__(self, layers: int, wrap: Callable[[nn.Module], nn.Module]) -> None:
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(layers)))
        for layer in model:
            layer.register_forward_hook(self.compute)
        self.layers, self.pause, self.model = layers, 0.0, wrap(model)
        self.optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        self.generator = torch.Generator().manual_seed(dist.get_rank())
        self.losses: list[float] = []

    def compute(self, _module: nn.Module, _inputs: Any, output: torch.Tensor) -> None:
        time.sleep(self.pause)
        output.register_hook(lambda _: time.sleep(2 * self.pause))

    def best_step(self, sleep: float) -> float:
        self.pause, times = sleep / (3 * self.layers), []
        for _ in range(5):
            start = time.perf_counter()
            loss = (self.model(torch.randn(4, WIDTH, generator=self.generator)) - 1).square().mean()
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            times.append(time.perf_counter() - start)
            self.losses.append(loss.item())
        return min(times)

    def time_gather(self) -> float:
        """Of one layer, by every rank at once, as a request and its answer."""
        times = []
        for _ in range(10):
            start = time.perf_counter()
            lazyshard.full_tensor(next(self.model.parameters()))
            times.append(time.perf_counter() - start)
        return statistics.median(times)


def train_with_ddp(layers: int) -> Iterator[list[float]]:
    trainer = Trainer(layers, nn.parallel.DistributedDataParallel)
    for _ in 0, *COMPUTE:
        trainer.best_step(0)
    yield trainer.losses


def train(layers: int) -> Iterator[tuple[list[float], list[tuple[float, float]], float]]:
    """The losses; the step's time and that alone, for no sleep and each of COMPUTE; a gather's."""
    sharded = Trainer(layers, functools.partial(lazyshard.shard, transport="c10d"))
    alone = Trainer(layers, lambda model: model)
    times = [(sharded.best_step(0), alone.best_step(0))]
    exposed = torch.tensor(times[0][0] - times[0][1])
    dist.broadcast(exposed, 0)
    for sleep in (multiple * exposed.item() for multiple in COMPUTE):
        times.append((sharded.best_step(sleep), alone.best_step(sleep)))
    yield sharded.losses, times, sharded.time_gather()


def train_until_cut() -> Iterator[str]:
    model = lazyshard.shard(nn.Linear(8, 8), transport="c10d", timeout=timedelta(seconds=3))
    yield ""
    start = time.monotonic()
    try:
        model(torch.ones(8)).sum().backward()
    except dist.DistError as error:
        yield f"after {time.monotonic() - start:.1f} s, {error}"


def cut_a_link(prefix: str, delay: float) -> None:
    with (
        network(prefix, 3, delay),
        Job(3, train_until_cut, enter_host=functools.partial(enter_host, prefix)) as job,
    ):
        job.advance()
        ip(f"-n {prefix}-hub link set far2 nomaster")
        for rank, report in enumerate(job.advance(timeout=60)):
            print(f"With rank 2 cut off, rank {rank} raises {report}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--delay", type=float, default=2, help="milliseconds, each way on each host's link"
    )
    delay, prefix = parser.parse_args().delay, f"lazyshard{os.getpid()}"
    if missing := [name for name in ("ip", "vde_switch", "wirefilter") if not shutil.which(name)]:
        parser.error(f"{missing[0]} is missing. Install iproute2, vde-switch and vde-wirefilter.")
    for hosts, layers in itertools.product((2, 4), LAYERS):
        with Job(hosts, train_with_ddp, layers) as job:
            expected = job.advance()
        with (
            network(prefix, hosts, delay),
            Job(hosts, train, layers, enter_host=functools.partial(enter_host, prefix)) as job,
        ):
            actual = job.advance(timeout=300)
        error = max(abs(a - b) for got, want in zip(actual, expected) for a, b in zip(got[0], want))
        whole, *exposed = (step - alone for step, alone in actual[0][1])
        print(
            f"{hosts} hosts, {layers} layers: losses within {error:.1e} of DDP's; "
            f"C = {1e3 * whole:.0f} ms, and a gather takes {1e3 * actual[0][2]:.0f}"
        )
        for multiple, (step, alone), left in zip(COMPUTE, actual[0][1][1:], exposed):
            print(
                f"  with a sleep of {multiple}C, or {1e3 * multiple * whole / (3 * layers):.0f} ms "
                f"in a layer's forward: {1e3 * step:.0f} ms, and {1e3 * alone:.0f} alone: "
                f"{1 - left / whole:.0%} hidden",
                flush=True,
            )
    cut_a_link(prefix, delay)


if __name__ == "__main__":
    main()
