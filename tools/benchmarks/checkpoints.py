"""What a save costs the training, beside DCP's async_save with FSDP2; and an export's memory."""

import argparse
import contextlib
import functools
import mmap
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import lazyshard
from lazyshard.check import _memory as memory
from lazyshard.check._gpt import GPT, loss_of
from lazyshard.check._job import Job

LAYERS, WIDTH = 13, 768  # With Adam's moments, 1.1 GB.


def seconds_of(call: Callable[[], Any]) -> tuple[float, Any]:
    dist.barrier()
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def untouched_like(tensor: torch.Tensor) -> torch.Tensor:
    """`clone` may get new pages or used ones, and those cost several times less."""
    pages = mmap.mmap(-1, tensor.nbytes, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=tensor.dtype).view(tensor.shape)


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    for target, source in zip(targets, sources):
        target.copy_(source)


def stalls(system: str, folder: str) -> Iterator[dict[str, float]]:
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from torch.distributed.fsdp import fully_shard

    model, ids = GPT(LAYERS, WIDTH, 2048, 16), torch.zeros(1, 16, dtype=torch.long)
    if system == "fsdp2":
        mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh)
        saving_group = dist.new_group()
    else:
        lazyshard.shard(model)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step() -> None:
        loss_of(model(ids), ids).backward()
        optimizer.step()
        optimizer.zero_grad()

    def save(background: bool) -> Any:
        if system != "fsdp2":
            return lazyshard.save(folder, model, optimizer, background=background)
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))
        write: Any = dcp.async_save if background else dcp.save
        return write(state, checkpoint_id=folder, process_group=saving_group)

    step()
    state = [t for p in model.parameters() for t in (p, *optimizer.state[p].values()) if t.dim()]
    own: Any = lazyshard.local_shard if system != "fsdp2" else lambda t: t.to_local()
    copies = [own(tensor).detach().clone() for tensor in state]
    # A job saves in one way or the other, and a save leaves the kernel work to do.
    blocking = statistics.median(seconds_of(lambda: save(False))[0] for _ in range(3))
    while True:
        times = {"blocking": blocking}
        fresh = [untouched_like(tensor) for tensor in copies]
        times["copy"] = seconds_of(functools.partial(copy_all, fresh, copies))[0]
        times["second copy"] = seconds_of(functools.partial(copy_all, fresh, copies))[0]
        del fresh
        times["step"] = min(seconds_of(step)[0] for _ in range(2))
        times["call"], future = seconds_of(lambda: save(True))
        times["stall"] = times["call"] + seconds_of(step)[0] - times["step"]
        future.result()
        yield times


def race(rounds: int) -> None:
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        jobs = {
            system: stack.enter_context(Job(2, stalls, system, f"{folder}/{system}"))
            for system in ("fsdp2", "lazyshard")
        }
        turns = [
            {system: job.advance()[0] for system, job in jobs.items()} for _ in range(rounds + 1)
        ]
    for system in jobs:
        times = [turn[system] for turn in turns[1:]]  # The first warms up.
        medians = {key: 1e3 * statistics.median(t[key] for t in times) for key in times[0]}
        print(f"{system}: " + ", ".join(f"{key} {ms:.0f} ms" for key, ms in medians.items()))


def _build(name: str) -> Any:
    import transformers

    if name == "gpt2":
        return transformers.GPT2LMHeadModel(transformers.GPT2Config())
    config = transformers.MixtralConfig(
        hidden_size=512, intermediate_size=1024, num_hidden_layers=8, vocab_size=8000
    )
    return transformers.MixtralForCausalLM(config)


def _export(model: Any, way: str, folder: Path) -> None:
    import safetensors.torch

    if way == "save_pretrained":
        model.save_pretrained(folder)
    elif way == "safetensors":
        safetensors.torch.save_model(model, str(folder / "model.safetensors"))
    else:
        torch.save(model.state_dict(), folder / "model.pt")


def exporting(name: str, way: str, transport: str) -> Iterator[tuple[float, float] | None]:
    """Ends with the model's size and that of its two largest tensors, in MB."""
    model = lazyshard.shard(_build(name), transport=transport)
    memory.free_at_once()
    yield None
    yield None
    with tempfile.TemporaryDirectory() as folder:
        if dist.get_rank() == 0:
            _export(model, way, Path(folder))
    dist.barrier()
    yield None
    sizes = sorted(p.nbytes / memory.MB for p in model.parameters())
    yield sum(sizes), sum(sizes[-2:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=["time", "memory"])
    args = parser.parse_args()
    if args.only != "memory":
        race(args.rounds)
    cases = [("gpt2", way) for way in ("save_pretrained", "safetensors", "torch.save")]
    for name, way in [*cases, ("mixtral", "save_pretrained")] if args.only != "time" else []:
        for transport in "c10d", "shm":
            with Job(2, exporting, name, way, transport) as job:
                growth = memory.peak_of(job)
                size, largest = job.advance()[0]
            print(
                f"{name} by {way} on {transport}: the peak grows by {growth:.0f} MB; the model has "
                f"{size:.0f}, and its two largest tensors {largest:.0f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
