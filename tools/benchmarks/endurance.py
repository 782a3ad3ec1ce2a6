"""Memory over a long run, the saving of step_in_backward, and the peak of loading from meta."""

import argparse
import ctypes
import functools
import gc
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

import lazyshard
from benchmarks.workloads import WORKLOADS
from lazyshard.check import _memory as memory
from lazyshard.check._gpt import GPT, loss_of
from lazyshard.check._job import Job

PRETRAINED = "openai-community/gpt2"


def long_run(transport: str, steps: int) -> Iterator[list[tuple[float, int, int]]]:
    """MB, threads and descriptors at each tenth of the run. It clips, and evaluates on one rank."""
    model = lazyshard.shard(GPT(2, 32, 64, 8), transport=transport)
    optimizer, samples = torch.optim.AdamW(model.parameters(), fused=True), []
    for step in range(1, steps + 1):
        ids = torch.randint(64, (1, 8))
        loss_of(model(ids), ids).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % 50 == 0 and torch.distributed.get_rank() == 0:
            model(ids)
        if step % (steps // 10) == 0:
            ctypes.CDLL(None).malloc_trim(0)
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            counts = (len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd"))
            samples.append(
                (pages * os.sysconf("SC_PAGE_SIZE") / memory.MB, next(counts), next(counts))
            )
    yield samples


def training(transport: str, in_backward: bool) -> Iterator[None]:
    workload = WORKLOADS["comm-heavy"]
    memory.free_at_once()
    yield
    model = lazyshard.shard(workload.model(), transport=transport)
    if in_backward:
        optimizer = lazyshard.step_in_backward(model, torch.optim.AdamW, fused=True)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    gc.collect()
    memory.free_at_once()
    yield
    for _ in range(3):
        workload.loss_function(0)(model).backward()
        if not in_backward:
            optimizer.step()
            optimizer.zero_grad()
    yield


def loading(transport: str, folder: str) -> Iterator[float | None]:
    import transformers

    import lazyshard._checkpoint.loading  # The baseline includes the imports.

    with torch.device("meta"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config.from_pretrained(folder)).eval()
    memory.free_at_once()
    yield None
    yield None
    lazyshard.load(folder, lazyshard.shard(model, device="cpu", transport=transport))
    yield None
    ids = torch.arange(16)[None]
    with torch.no_grad():
        expected = transformers.GPT2LMHeadModel.from_pretrained(folder)(ids).logits
        yield (model(ids).logits - expected).abs().max().item()


def opening(folder: str, dtype: torch.dtype) -> Iterator[tuple[float, float] | None]:
    """Ends with its share and the two largest tensors, in MB."""
    from transformers import AutoConfig, AutoModelForCausalLM

    from_pretrained = lazyshard.hf.from_pretrained
    with torch.device("meta"):  # The baseline includes the imports.
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    lazyshard.shard(torch.nn.Linear(1, 1))
    memory.free_at_once()
    yield None
    yield None
    model = from_pretrained(AutoModelForCausalLM, folder, dtype=dtype)
    yield None
    largest = sum(sorted(p.nbytes for p in model.parameters())[-2:])
    yield lazyshard.stats(model).shard_bytes / memory.MB, largest / memory.MB


def measure_opening(gpt2: str) -> None:
    import transformers

    with tempfile.TemporaryDirectory() as mixtral:
        config = transformers.MixtralConfig(
            vocab_size=8000,
            hidden_size=512,
            intermediate_size=1024,
            num_hidden_layers=8,
            num_attention_heads=8,
        )
        transformers.MixtralForCausalLM(config).save_pretrained(mixtral)
        for name, folder in ("gpt2", gpt2), ("a small Mixtral", mixtral):
            for dtype in torch.float32, torch.bfloat16:
                with Job(4, opening, folder, dtype) as job:
                    peak = memory.peak_of(job, with_files=True)
                    share, largest = max(job.advance())
                print(
                    f"from_pretrained: {name} in {dtype} on 4 ranks peaks at {peak:.0f} MB; a "
                    f"share is {share:.0f}, and the two largest tensors {largest:.0f}"
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    steps = parser.parse_args().steps
    from huggingface_hub import snapshot_download

    folder = snapshot_download(PRETRAINED, allow_patterns=["config.json", "model.safetensors"])
    measure_opening(folder)
    for transport in "c10d", "shm":
        with Job(4, loading, transport, folder) as job:
            peak = memory.peak_of(job, with_files=True)
            error = max(job.advance())
        print(
            f"{transport}: gpt2 loads on 4 ranks in {peak:.0f} MB a rank; logits within {error:.1e}"
        )

        peaks = []
        for in_backward in False, True:
            with Job(2, functools.partial(training, transport), in_backward) as job:
                peaks.append(memory.peak_of(job))
        print(f"{transport}: comm-heavy takes {peaks[0]:.0f} MB; stepped early, {peaks[1]:.0f}")

        with Job(2, long_run, transport, steps) as job:
            for rank, (first, *_, last) in enumerate(job.advance(timeout=3600)):
                print(
                    f"{transport}: rank {rank}, from step {steps // 10} to {steps}: "
                    f"{last[0] - first[0]:+.2f} MB, {last[1] - first[1]:+} threads, "
                    f"{last[2] - first[2]:+} descriptors",
                    flush=True,
                )


if __name__ == "__main__":
    main()
