"""Strategies, no_sync, step_in_backward and periodic averaging."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from cases.common import PROBE, Net, adam, batch, mse, placed, sgd, train, update
from everywhere import SETTINGS, under
from features import grid
from parity import Env
from ranks import on_ranks
from torch import nn
from torch.distributed.algorithms.model_averaging import averagers
from torch.distributed.fsdp import ShardingStrategy
from torch.distributed.optim import PostLocalSGDOptimizer
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from twins import Twins, gradients, weights

import lazyshard

WITH_BFLOAT16 = [
    *SETTINGS,
    (3, "sim", "c10d", "bfloat16+offload"),
    (4, "cpu", "c10d", "bfloat16+hybrid"),
]


def assert_alike(actual, expected, features):
    tolerance = 2e-2 if "bfloat16" in features else 2e-5
    assert_close(actual, expected, rtol=tolerance, atol=tolerance)


@on_ranks(4, ["c10d"])
def test_what_each_strategy_stores_and_gathers():
    def measure(**options):
        model = lazyshard.shard(Net(depth=8), **options)
        train(Env(True, ""), model, optimizer := sgd(model))
        loss = model(PROBE).sum()
        before = lazyshard.stats(model)
        loss.backward()
        after = lazyshard.stats(model)
        momentum = lazyshard.local_shard(optimizer.state[model.head.weight]["momentum_buffer"])
        assert momentum.numel() == lazyshard.local_shard(model.head.weight.grad).numel()
        share = sum(p.nbytes for p in model.parameters()) / after.shard_bytes
        return share, 64 / momentum.numel(), after.received_bytes > before.received_bytes

    for strategy in "full_shard", "FULL_SHARD", ShardingStrategy.FULL_SHARD:
        assert measure(strategy=strategy) == (4, 4, True)
    for strategy in "Shard_Grad_Op", ShardingStrategy.SHARD_GRAD_OP:
        assert measure(strategy=strategy) == (4, 4, False)
    assert measure(strategy=ShardingStrategy.NO_SHARD) == (1, 1, False)
    assert measure(strategy="no_shard", group=grid()) == (1, 1, False)
    assert measure(group=grid()) == measure(group=grid(), strategy="hybrid_shard") == (2, 2, True)
    assert measure(group=grid(), strategy=ShardingStrategy._HYBRID_SHARD_ZERO2) == (2, 2, False)


@under()
def test_every_rank_starts_from_rank_0(features):
    def build(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Embedding(3, 4, max_norm=9), nn.Linear(4, 5), nn.BatchNorm1d(5))
        model[2].running_mean.normal_()
        return model

    model = Env(True, "", features).wrap(build(dist.get_rank()))
    assert_close(
        {k: v.cpu() + 0 for k, v in model.state_dict().items()}, dict(build(0).state_dict())
    )


@under(*WITH_BFLOAT16)
def test_no_sync_keeps_gradients_local_until_the_next_backward(features):
    twins = Twins(features)
    model, plain, env = twins.sharded, twins.plain, twins.env
    optimizers = sgd(model), sgd(plain)
    for step in range(3):
        reductions = lazyshard.stats(model).reductions
        with lazyshard.no_sync(model):
            for micro in range(2):
                for twin in model, plain:
                    mse(twin, batch(env, 3 * step + micro)).backward()
        assert lazyshard.stats(model).reductions == reductions
        assert not lazyshard.is_sharded(model.stem.weight.grad)
        assert_alike(gradients(model), gradients(plain), features)
        # Only the head is in this graph, and yet everything must be averaged.
        last = lambda twin: twin.head(placed(torch.ones(16))).float().sum().backward()
        last(model)
        with twins.averaging():
            last(plain)
        assert all(lazyshard.is_sharded(p.grad) for p in model.parameters())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad(set_to_none=step == 0)
    assert_alike(weights(model), weights(plain), features)


@on_ranks(2)
def test_a_step_averages_nothing():
    model = lazyshard.shard(nn.Linear(1, 1, bias=False))
    before = model.weight.item()
    with lazyshard.no_sync(model):
        model(torch.tensor([1.0 + dist.get_rank()])).backward()
    sgd(model, lr=1.0).step()
    assert model.weight.item() == pytest.approx(before - 1 - dist.get_rank())


def looped(reentrant, order):
    class Looped(Net):
        def encode(self, x):
            h = self.stem(x)
            for index in order():
                block = self.blocks[index]
                h = block(h) if reentrant is None else checkpoint(block, h, use_reentrant=reentrant)
            return h

    return Looped(depth=4)


@under(*WITH_BFLOAT16)
def test_step_in_backward_matches_a_step_after_it(features):
    rank = dist.get_rank()
    programs = [
        (looped(None, lambda: range(4)), torch.optim.AdamW, dict(lr=0.01, eps=1e-3)),
        (looped(False, lambda: [rank % 3, 3, 0]), torch.optim.Adafactor, dict(lr=0.01)),
        (looped(True, lambda: [0, 1, 0, 2]), torch.optim.SGD, dict(lr=0.02, momentum=0.9)),
    ]
    for model, kind, settings in programs:
        twins = Twins(features, model)
        optimizer = lazyshard.step_in_backward(model, kind, **settings)
        stock = kind(twins.plain.parameters(), **settings)
        schedules = [torch.optim.lr_scheduler.StepLR(o, 1, 0.7) for o in (optimizer, stock)]
        for step in range(4):
            accumulates = step == 2
            with lazyshard.no_sync(model) if accumulates else contextlib.nullcontext():
                mse(model, batch(twins.env, step)).backward()
                with twins.averaging():
                    mse(twins.plain, batch(twins.env, step)).backward()
            if not accumulates:
                assert all(p.grad is None for p in model.parameters())
                stock.step()
                stock.zero_grad()
                for schedule in schedules:
                    schedule.step()
        assert_alike(weights(model), weights(twins.plain), features)


@on_ranks(3, ["c10d", "shm", "_backend"])
def test_step_in_backward_steps_as_it_goes_and_stays_on_the_plan():
    model = lazyshard.shard(nn.Sequential(*(nn.Linear(48, 48) for _ in range(16))))
    lazyshard.step_in_backward(model, torch.optim.SGD, lr=0.01)
    seen = []

    def near_the_end(_):
        seen.append(
            (sum(p.grad is not None for p in model.parameters()), model[-1].weight._version)
        )

    for step in range(5):
        requests = lazyshard.stats(model).requests
        (h := model[0](torch.ones(48))).register_hook(near_the_end)
        version = model[-1].weight._version
        model[1:](h).sum().backward()
        assert seen[-1] == (0, version + 1)
        assert step < 2 or lazyshard.stats(model).requests == requests


@on_ranks(2)
def test_step_in_backward_with_an_optimizer_that_counts_in_its_group():
    class Counting(torch.optim.SGD):
        def step(self):
            self.param_groups[0]["count"] = self.param_groups[0].get("count", 0) + 1
            super().step()

    model = lazyshard.shard(Net(depth=6))
    optimizer = lazyshard.step_in_backward(model, Counting)
    for _ in range(3):
        model(PROBE).sum().backward()
    assert optimizer.param_groups[0]["count"] == 3
    with pytest.raises(ValueError, match="already steps"):
        lazyshard.step_in_backward(model.head, Counting)
    with pytest.raises(ValueError, match="call lazyshard.shard"):
        lazyshard.step_in_backward(Net(), Counting)


@under((4, "cpu", "shm", ""), (4, "cpu", "c10d", "shard_grad_op"), (4, "sim", "c10d", "offload"))
def test_periodic_averaging_matches_torchs(features):
    rows, columns = grid().get_group("shard"), grid().get_group("replicate")
    for group in None, columns, grid()["replicate"]:
        twins = Twins(features, group=rows)
        ddp = nn.parallel.DistributedDataParallel(twins.plain, process_group=rows)
        ours = lazyshard.PeriodicModelAverager(2, warmup_steps=1, group=group)
        theirs = averagers.PeriodicModelAverager(2, warmup_steps=1)
        runs = [
            (twins.sharded, PostLocalSGDOptimizer(adam(twins.sharded), ours)),
            (ddp, PostLocalSGDOptimizer(adam(ddp), theirs)),
        ]
        for step in range(5):
            for model, optimizer in runs:
                update(optimizer, mse(model, batch(twins.env, step)))
            assert_alike(weights(twins.sharded), weights(ddp), features)
    with pytest.raises(ValueError, match="period must be an int of at least 1"):
        lazyshard.PeriodicModelAverager(0)
