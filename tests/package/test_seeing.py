"""The profiler and `summary`."""

import re
import time

import torch
import torch.distributed as dist
from ranks import on_ranks

import lazyshard
from lazyshard.check._gpt import GPT

IDS = torch.zeros(1, 8, dtype=torch.long)


def build():
    return lazyshard.shard(GPT(layers=4, width=64, vocab=500, context=8))


@on_ranks(2, ["c10d"])
def test_the_profiler_names_gathers_waits_and_reductions_by_unit():
    model = build()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(IDS).sum().backward()
    names = {event.name for event in profile.events()}
    for verb in "gather", "wait", "reduce", "wait for gradients of":
        assert f"lazyshard::{verb} blocks.2" in names
    assert "lazyshard::fence at backward()" in names


@on_ranks(2)
def test_summary_gives_the_figures_and_advice_to_a_rank_that_waits():
    model = build()
    for _ in range(2):
        model(IDS).sum().backward()
        torch.nn.utils.get_total_norm([model.head.weight.grad])
    if dist.get_rank() == 1:
        time.sleep(1)
    torch.nn.utils.clip_grad_norm_([model.head.weight], 1.0)
    model.head.weight.grad.sum()  # Rank 0 has to wait for this version.
    model(IDS)
    text, stats = lazyshard.summary(model), lazyshard.stats(model)
    assert re.search(r"GPT: full_shard over 2 ranks, transport (c10d|shm)", text)
    assert "517 KB on this rank, of 1.01 MB" in text and "Window: 392 KB" in text
    assert re.search(r"blocks.1 \.\.\. blocks.3 \(3 units\) +195 KB each", text)
    assert "shm" in text or (
        stats.prefetched_gathers > 0 and f"{stats.prefetched_gathers} prefetch hits" in text
    )
    assert dist.get_rank() == 1 or "Raise max_gathered_bytes" in text, text
    assert lazyshard.summary(torch.nn.Linear(1, 1)) == "This Linear is not sharded."
