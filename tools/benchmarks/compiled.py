"""The tensors that a step holds under torch.compile(model), beside the eager model's.

A process's peak also counts the compiler's own objects. This counts only tensors.
"""

import argparse
import itertools
from collections.abc import Iterator

import torch
from torch.profiler import ProfilerActivity, profile

import lazyshard
from benchmarks.workloads import WORKLOADS
from lazyshard.check._job import Job
from lazyshard.check._memory import MB
from lazyshard.check._workload import adamw


def peak_of_step(transport: str, is_compiled: bool) -> Iterator[tuple[float, float]]:
    """In MB: what a steady step allocates at its peak, and the most that was ever gathered."""
    workload = WORKLOADS["compiled"]
    model = lazyshard.shard(workload.model(), transport=transport)
    forward = torch.compile(model) if is_compiled else model
    optimizer, loss = adamw(model.parameters()), workload.loss_function(0)

    def step() -> None:
        loss(forward).backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(3):
        step()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        step()
    assert run.profiler is not None
    events = sorted(run.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    held = itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]")
    yield max(held) / MB, lazyshard.stats(model).peak_gathered_bytes / MB


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    for transport, is_compiled in itertools.product(("c10d", "shm"), (False, True)):
        with Job(2, peak_of_step, transport, is_compiled) as job:
            allocated, gathered = max(job.advance(timeout=600))
        print(
            f"{transport}, {'compiled' if is_compiled else 'eager'}: a step allocates at most "
            f"{allocated:.1f} MB, and {gathered:.1f} are gathered",
            flush=True,
        )


if __name__ == "__main__":
    main()
