"""PEFT's adapters on a sharded model, beside the same model under DDP."""

import pytest
import torch
import torch.distributed as dist

import lazyshard
from integrations.common import (
    all_sharded,
    assert_near,
    assert_same,
    on_two_ranks,
    tiny_gpt2,
    token_rows,
    weights,
    with_lora,
)


def train(model):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=1.0)
    for ids in token_rows(6, seed=dist.get_rank()).split(2):
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def build(order, add):
    if order == "before":
        return lazyshard.shard(add(tiny_gpt2()))
    return add(lazyshard.shard(tiny_gpt2()))


@pytest.mark.parametrize("order", ["before", "after"])
@on_two_ranks
def test_lora_trains_saves_loads_and_merges(folder, *, order):
    import peft

    plain, model = with_lora(tiny_gpt2()), build(order, with_lora)
    train(torch.nn.parallel.DistributedDataParallel(plain))
    train(model)
    assert all_sharded(model.parameters())
    assert all(t.any() for name, t in weights(model).items() if "lora_B" in name)
    assert_near(weights(model), weights(plain))

    if dist.get_rank() == 0:
        model.save_pretrained(folder)
    dist.barrier()
    load = lambda base: peft.PeftModel.from_pretrained(base, folder)
    loaded = build(order, load)
    assert_same(weights(load(tiny_gpt2())), weights(model))
    assert_same(weights(loaded), weights(model))

    expected, ids = plain.merge_and_unload(), token_rows(2)
    for merged in model.merge_and_unload(), loaded.merge_and_unload(safe_merge=True):
        assert all_sharded(merged.parameters())
        assert_near(weights(merged), weights(expected))
        assert_near(merged(ids).logits, expected(ids).logits)
