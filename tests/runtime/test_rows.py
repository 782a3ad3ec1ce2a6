"""Reads of only some rows: what moves, and that the values are the same."""

import copy
import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from cases.common import seeded
from features import options_for
from parity import averaging_by_hand
from ranks import on_ranks, rank_device
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from twins import gradients, weights

import lazyshard
from runtime.test_traffic import cost

ROWS, WIDTH = 5003, 64  # The shards end inside rows.
EXPERTS = 32


def twins(model, **options):
    model.to(rank_device())
    return lazyshard.shard(copy.deepcopy(model), **options), model


def table():
    return nn.Embedding(ROWS, WIDTH)


def lookups(ids):
    starts = torch.tensor([0, 1])
    return [
        lambda w: F.embedding(ids.view(1, -1), w),
        lambda w: F.embedding(ids.int(), w[:, 8:40]),
        lambda w: F.embedding_bag(ids, w, starts, mode="mean", padding_idx=int(ids[-1])),
        lambda w: F.embedding_bag(ids, w, starts, mode="sum", per_sample_weights=ids.float()),
        lambda w: w.index_select(0, ids),
        lambda w: w[ids - ROWS],
        lambda w: w[int(ids[0])] * 2,
        lambda w: w[int(ids[0]) :][:3].t().double(),
        lambda w: w[int(ids[0]), 3].item(),
    ]


@on_ranks(3, ["c10d", "_backend"])
def test_each_lookup_moves_only_its_rows():
    ids = torch.tensor([ROWS // 3, 0, ROWS - 1, 2 * ROWS // 3, 0, 77 + dist.get_rank()])
    for look_up in lookups(ids):
        model, plain = twins(table())
        assert_close(look_up(model.weight), look_up(plain.weight), rtol=0, atol=0)
        stats = lazyshard.stats(model)
        assert (stats.gathers, stats.row_reads) == (0, 1)
        assert stats.received_bytes <= 5 * WIDTH * 4


@on_ranks(2, ["c10d"])
def test_what_rows_cannot_serve_takes_the_whole():
    ids = torch.tensor([3, 9])
    for look_up in (
        lambda w: F.embedding(torch.arange(ROWS), w),
        lambda w: torch.embedding_bag(w, ids, torch.tensor([0]), False, 2)[3],
        lambda w: w.index_select(1, ids),
        lambda w: w[:, 0] + 1,
        lambda w: w[ids, ids],
        lambda w: torch.as_strided_copy(w[0], (2,), (1,), 9 * WIDTH),
    ):
        model, plain = twins(table())
        assert_close(look_up(model.weight), look_up(plain.weight))
        assert lazyshard.stats(model).row_reads == 0
    with pytest.raises(IndexError):
        lazyshard.shard(table())(torch.tensor([ROWS]))


@on_ranks(2, ["c10d"])
def test_more_ranges_than_one_request_holds():
    model, plain = twins(nn.Embedding(40_000, 8))
    ids = torch.arange(0, 40_000, 20)
    assert_close(model(ids), plain(ids))
    assert lazyshard.stats(model).gathers == 0 and lazyshard.stats(model).requests == 3


@on_ranks(2, ["c10d"])
def test_a_tensor_that_would_stay_gathered_is_so_once_its_rows_have_cost_enough():
    model = lazyshard.shard(table())
    for row in range(100):
        model(torch.tensor([row]))
    stats = lazyshard.stats(model)
    assert stats.gathers == 1 and 0 < stats.row_reads < 30


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(128)
        self.up = nn.Parameter(torch.randn(EXPERTS, 256, 128) / 16)

    def forward(self, x, chosen, is_grouped=False):
        h = self.norm(x)
        if is_grouped:
            counts = torch.tensor(chosen).bincount(minlength=EXPERTS) * len(x)
            ends = counts.cumsum(0).int()
            return x + torch._grouped_mm(h.repeat(len(chosen), 1), self.up.mT, ends).sum(0)[:128]
        return x + sum(F.linear(h, self.up[expert])[:, :128] for expert in chosen)


def mixture():
    return nn.ModuleList(Experts() for _ in range(4))


def decode(model, count, seed, **options):
    x = torch.randn(4, 128, generator=seeded(seed)).to(rank_device())
    for layer in model:
        x = layer(x, random.Random(seed).sample(range(EXPERTS), count), **options)
    return x


@torch.no_grad()
def check_decoding(features):
    model, plain = twins(mixture(), cpu_offload=features == "offload")
    options = dict(is_grouped=features == "grouped")
    for seed in range(dist.get_rank(), 9, dist.get_world_size()):
        assert_close(decode(model, 1, seed, **options), decode(plain, 1, seed, **options))
    assert lazyshard.stats(model).received_bytes < model[0].up.nbytes
    assert cost(model, lambda: decode(model, 1, 0, **options)).row_reads == len(model)


@pytest.mark.parametrize(
    ("device", "transport", "features"),
    [
        ("cpu", "c10d", ""),
        ("cpu", "c10d", "grouped"),
        ("sim", "peer", ""),
        ("sim", "c10d", ""),
        ("sim", "c10d", "offload"),
    ],
)
def test_decoding_fetches_only_the_chosen_experts(world, device, transport, features):
    world(3, device).run(check_decoding, features, transport=transport)


@on_ranks(2, ["c10d"])
def test_experts_that_are_all_used_go_by_the_plan_until_they_no_longer_are():
    model = lazyshard.shard(mixture())
    step = lambda count: cost(model, lambda: decode(model, count, 0).sum().backward())
    *_, steady = (step(EXPERTS) for _ in range(5))
    assert steady.row_reads == steady.requests == 0 and steady.gathers > 0
    *_, sparse = (step(1) for _ in range(5))
    assert sparse.row_reads == 2 * len(model)
    assert sparse.received_bytes < (sparse.row_reads + 1) * model[0].up[0].nbytes


@on_ranks(2, ["c10d"])
def test_mixed_precision_reads_rows_too():
    model, plain = twins(table(), mixed_precision=lazyshard.MixedPrecision(torch.bfloat16))
    ids = torch.tensor([1, ROWS - 2])
    assert_close(model(ids), plain(ids).bfloat16(), rtol=0, atol=0)
    assert lazyshard.stats(model).gathers == 0


def run_program(model, seed, no_sync):
    """Each rank draws its own reads and graphs, and all draw the same writes and steps."""
    together, alone = random.Random(seed), random.Random(f"{seed} {dist.get_rank()}")
    optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5), []
    weight = model.weight
    draw = lambda: torch.tensor(alone.choices(range(ROWS), k=alone.choice([2, 30, 2000])))
    look_up = lambda: model(draw().to(weight.device)).tanh().mean()
    seed_of_loss = lambda: torch.ones((), requires_grad=True).to(weight.device)
    tied_head = lambda: F.linear(model(draw()[:2].to(weight.device)), weight).tanh().mean()
    mode = lambda: alone.choice(["sum", "mean", "max"])
    bag = lambda: F.embedding_bag(draw().view(2, -1).to(weight.device), weight, mode=mode())
    select = lambda: weight.index_select(0, draw().to(weight.device)).tanh().mean()
    terms = [look_up] * 4 + [lambda: weight[alone.randrange(ROWS)].sum(), tied_head]
    terms += [select, lambda: bag().tanh().mean()]

    def loss():
        total = sum((term() for term in alone.choices(terms, k=alone.randrange(3))), seed_of_loss())
        if together.random() < 0.8:
            return total
        scale = lambda x, ids: x * model(ids).mean()
        return checkpoint(scale, total, draw().to(weight.device), use_reentrant=True)

    def accumulate():
        with no_sync():
            look_up().backward()
        (loss() + look_up()).backward()

    def write():
        with torch.no_grad():
            weight[together.randrange(ROWS)].add_(1) if together.random() < 0.5 else weight.mul_(
                0.9
            )

    actions = [lambda: loss().backward()] * 3 + [accumulate, write, optimizer.step]
    actions += [optimizer.zero_grad, lambda: optimizer.zero_grad(set_to_none=False)]
    for _ in range(12):
        together.choice(actions)()
        for _ in range(alone.randrange(3)):
            tensor = weight.grad if weight.grad is not None and alone.random() < 0.3 else weight
            reads = lookups(draw())[4:] if weight.is_cpu else lookups(draw())[5:]
            seen.append(torch.as_tensor(alone.choice(reads)(tensor.detach())).cpu())
    return seen, weights(model), gradients(model)


def check_programs(seeds, features):
    row_reads = 0
    for seed in seeds:
        model = copy.deepcopy(plain := table().to(rank_device()))
        with averaging_by_hand([plain]):
            expected = run_program(plain, seed, torch.enable_grad)
        lazyshard.shard(model, **options_for(features, model))
        got = run_program(model, seed, lambda model=model: lazyshard.no_sync(model))
        assert_close(got, expected, msg=f"seed {seed}: {{}}".format)
        row_reads += lazyshard.stats(model).row_reads
    return row_reads


@pytest.mark.parametrize(
    ("size", "device", "transport", "features"),
    [
        (3, "cpu", "c10d", []),
        (3, "cpu", "shm", []),
        (4, "cpu", "c10d", []),
        (4, "cpu", "c10d", ["hybrid"]),
        (2, "sim", "peer", []),
        (3, "sim", "c10d", []),
        (4, "sim", "c10d", ["hybrid", "offload"]),
    ],
)
def test_random_programs_give_the_unsharded_answer(world, size, device, transport, features):
    seeds = range(100 * size, 100 * size + 8)
    row_reads = world(size, device).run(check_programs, seeds, features, transport=transport)
    assert any(row_reads) == ((device, transport) != ("sim", "c10d"))  # It reads none in training.
