"""Pretrained distilgpt2 on real text, beside DDP."""

import functools
from pydoc_data.topics import topics

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

import lazyshard

NAME = "distilbert/distilgpt2"


def finetune(sharded):
    model = AutoModelForCausalLM.from_pretrained(NAME).train()
    tokens = AutoTokenizer.from_pretrained(NAME)(
        topics["assignment"][:2500], return_tensors="pt"
    ).input_ids
    run = lazyshard.shard(model) if sharded else torch.nn.parallel.DistributedDataParallel(model)
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True), []
    torch.manual_seed(dist.get_rank())
    for ids in tokens.split(24, dim=1)[dist.get_rank() :: dist.get_world_size()][:4]:
        optimizer.zero_grad()
        loss = run(ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    if sharded:
        state = [t for p in model.parameters() for t in (p, p.grad, *optimizer.state[p].values())]
        stored = sum(
            (lazyshard.local_shard(t) if lazyshard.is_sharded(t) else t).nbytes for t in state
        )
        assert stored <= 1.02 / dist.get_world_size() * sum(t.nbytes for t in state)
        stats = lazyshard.stats(model)
        assert (
            0
            < stats.peak_gathered_bytes
            <= stats.window_bytes
            < sum(p.nbytes for p in model.parameters())
        )
    return losses


@functools.cache
def under_ddp(ranks):
    return ranks.run(finetune, False, seconds=600)


@pytest.mark.parametrize("transport", ["c10d", "shm"])
@pytest.mark.parametrize("size", [pytest.param(2, marks=pytest.mark.extra), 3])
def test_losses_match_ddp_in_a_share_of_the_memory(world, size, transport):
    expected = under_ddp(world(size))
    torch.testing.assert_close(
        world(size).run(finetune, True, transport=transport, seconds=300),
        expected,
        rtol=0,
        atol=1e-3,
    )
