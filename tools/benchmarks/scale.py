"""Traffic and memory as ranks are added, and host time as tensors are."""

import dataclasses
import itertools
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import lazyshard
from benchmarks.systems import SYSTEMS
from benchmarks.workloads import WORKLOADS, floor_mb
from lazyshard.check._gpt import GPT
from lazyshard.check._job import Job
from lazyshard.check._race import Race

COUNTS = "gathers", "received_bytes", "reductions", "requests", "control_messages"


def host_times(transport: str | None, tensors: int) -> Iterator[tuple[float, float]]:
    """Tiny layers, so that the time is bookkeeping. With no transport, nothing is sharded."""
    while True:
        model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(tensors // 2)))
        if transport:  # This pays for what a process does once, and for dropping the last model.
            lazyshard.shard(nn.Linear(1, 1), transport=transport)
        dist.barrier()
        start = time.perf_counter()
        if transport:
            lazyshard.shard(model, transport=transport)
        times = [time.perf_counter() - start]
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for _ in range(5):
            start = time.perf_counter()
            model(torch.ones(16)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            times.append(time.perf_counter() - start)
        del optimizer
        yield times[0], min(times[2:])


def steady_traffic() -> Iterator[dict[str, int]]:
    """The least that a step with clipping counts. More means that a rank stalled and said so."""
    model = lazyshard.shard(GPT(8, 64, 64, 8), transport="c10d")
    optimizer, totals = torch.optim.AdamW(model.parameters()), []
    for _ in range(20):
        model(torch.zeros(1, 8, dtype=torch.long)).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        totals.append(dataclasses.asdict(lazyshard.stats(model)))
    steps = list(itertools.pairwise(totals[3:]))
    yield {name: min(after[name] - before[name] for before, after in steps) for name in COUNTS}


def ring_bytes() -> Iterator[int]:
    """All the shared memory on the host, when the model is next to nothing."""
    model = lazyshard.shard(nn.Linear(1, 1), transport="shm")
    model(torch.ones(1)).backward()
    sizes = {}
    for line in Path("/proc/self/maps").read_text().splitlines():
        if "memfd:lazyshard" in line:
            addresses, _, _, _, inode, *_ = line.split()
            begin, end = (int(address, 16) for address in addresses.split("-"))
            sizes[inode] = end - begin
    yield sum(sizes.values())


def main() -> None:
    print(f"{'ranks':10}" + "".join(f"{name:>18}" for name in COUNTS) + "   a step, busiest rank")
    for world in 2, 4, 8, 16:
        with Job(world, steady_traffic) as job:
            ranks = job.advance()
        print(f"{world:<10}" + "".join(f"{max(r[name] for r in ranks):18}" for name in COUNTS))

    print(f"\n{'ranks':10}MB of shm's rings, for the host")
    for world in 2, 4, 8, 16:
        with Job(world, ring_bytes) as job:
            print(f"{world:<10}{job.advance()[0] / 2**20:.1f}", flush=True)

    print()
    print(f"{'transport':10}{'shard ms':>22}{'step ms':>22}   at 1,000 and 10,000 tensors")
    for transport in "c10d", "shm", None:
        with (
            Job(2, host_times, transport, 1000) as few,
            Job(2, host_times, transport, 10_000) as many,
        ):
            turns = [[job.advance()[0] for job in (few, many)] for _ in range(8)]
        best = 1e3 * torch.tensor(turns).amin(0).t()
        cells = [f"{a:.0f}, {b:.0f} (x{b / a:.1f})" for a, b in best.tolist()]
        name, shard = (transport, cells[0]) if transport else ("unsharded", "-")
        print(f"{name:10}{shard:>22}{cells[1]:>22}", flush=True)

    systems, workload = ["fsdp2", "lazyshard-c10d", "lazyshard"], WORKLOADS["comm-heavy"]
    print(
        f"\n{'ranks':10}"
        + "".join(f"{name:>16}" for name in ("floor", *systems))
        + "   peak MB a rank"
    )
    for world in 2, 4, 8:
        race = Race({name: SYSTEMS[name] for name in systems}, workload, world)
        race.measure_memory()
        peaks = [floor_mb(workload, world), *(result.peak_mb for result in race.results.values())]
        print(f"{world:<10}" + "".join(f"{peak:16.0f}" for peak in peaks), flush=True)


if __name__ == "__main__":
    main()
