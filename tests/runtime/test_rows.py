"""Reads and gradients of only some rows: what moves, and that the values are the same."""

import copy
import itertools
import random

import pytest
import sim
import torch
import torch.distributed as dist
import torch.nn.functional as F
from cases.common import seeded
from dispatch.test_modes import OpLog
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


def backward(model, seed):
    ids = torch.randint(ROWS, (2, 9), generator=seeded(seed + 100 * dist.get_rank()))
    ids[0, :4] = torch.tensor([0, 0, ROWS // 3, 2 * ROWS // 3])
    ids = ids[:, : 9 - dist.get_rank()].to(rank_device())
    (model(ids).square().sum() + model(ids[0]).sum()).backward()


EVERYWHERE = pytest.mark.parametrize(
    ("device", "transport"), [("cpu", "c10d"), ("cpu", "shm"), ("sim", "c10d"), ("sim", "peer")]
)


def check_no_bucket():
    for options in {}, dict(padding_idx=0):
        model, plain = twins(nn.Embedding(ROWS, WIDTH, **options))
        for seed in range(2):  # The second adds to the first.
            backward(model, seed)
            with averaging_by_hand([plain]):
                backward(plain, seed)
            assert_close(gradients(model), gradients(plain))
        assert lazyshard.is_sharded(model.weight.grad) and lazyshard.stats(model).reductions == 0


@EVERYWHERE
@pytest.mark.parametrize("size", [1, 3])
def test_a_tables_gradient_takes_no_bucket(world, size, device, transport):
    world(size, device).run(check_no_bucket, transport=transport)


class Watched(nn.Embedding):
    hook = None

    def forward(self, ids):
        if self.hook:
            self.weight.register_hook(self.hook)
        return super().forward(ids)


def check_mixed_precision():
    model, plain = twins(
        Watched(ROWS, WIDTH), mixed_precision=lazyshard.MixedPrecision(torch.bfloat16)
    )
    ids, seen = torch.tensor([1, ROWS // 3, ROWS - 1 - dist.get_rank()]).to(rank_device()), []
    for model.hook in None, seen.append:  # On the cast.
        model(ids).sum().backward()
        assert (lazyshard.stats(model).reductions == 0) == (not model.hook)
        with averaging_by_hand([plain]):
            plain(ids).sum().backward()
        assert_close(gradients(model), gradients(plain), rtol=1e-2, atol=0)
    assert [grad.sum().item() for grad in seen] == [len(ids) * WIDTH]


@EVERYWHERE
def test_nor_does_it_under_mixed_precision(world, device, transport):
    world(3, device).run(check_mixed_precision, transport=transport)


@on_ranks(2, ["shm"])
def test_a_wider_reduce_dtype_keeps_its_bucket():
    precision = lazyshard.MixedPrecision(reduce_dtype=torch.float32)
    model, _ = twins(nn.Embedding(2 * ROWS, WIDTH).bfloat16(), mixed_precision=precision)
    assert cost(model, lambda: backward(model, 0)).reductions > 0


@on_ranks(2, ["c10d", "peer"], "sim")
def test_no_row_is_gathered_for_a_backward_that_has_failed():
    def fail(_grad):
        raise torch.OutOfMemoryError("no room")

    model, plain = twins(table())
    out = model(torch.arange(9).to(rank_device()))
    if dist.get_rank() == 0:
        out.register_hook(fail)
    with (
        torch.profiler.profile() as profile,
        pytest.raises((torch.OutOfMemoryError, dist.DistError), match="no room|on rank 0"),
    ):
        out.sum().backward()
    assert "aten::embedding_dense_backward" not in {event.name for event in profile.events()}
    model.zero_grad()
    backward(model, 0)
    with averaging_by_hand([plain]):
        backward(plain, 0)
    assert_close(gradients(model), gradients(plain))


@on_ranks(2, ["c10d", "peer"], "sim")
def test_on_a_device_the_host_waits_for_no_row():
    model, ids = twins(table())[0], torch.arange(9 + dist.get_rank()).to(rank_device())
    for _ in range(3):
        before = sim.counts()
        figures = cost(model, lambda: model(ids).sum().backward())
        counts = sim.counts() - before
    assert figures.reductions == counts["host_syncs"] == counts["bytes_through_host"] == 0


@on_ranks(2, ["c10d"])
def test_the_lookups_of_a_tied_table_give_autograd_no_whole_gradient():
    def run(model, head_comes_first, casts):
        ids, x = torch.tensor([1, 5 + dist.get_rank(), 1]), torch.ones(2, WIDTH) / WIDTH
        with torch.autocast("cpu", enabled=casts):
            terms = [lambda: F.linear(x, model.weight).mean(), lambda: model(ids).square().sum()]
            loss = sum(term() for term in terms[:: 1 if head_comes_first else -1])
        with torch.profiler.profile() as profile:
            loss.backward()
        parent_of = lambda event: getattr(event.cpu_parent, "name", "")
        dense = [e for e in profile.events() if e.name == "aten::embedding_dense_backward"]
        return "aten::embedding_backward" in map(parent_of, dense)

    model, plain = twins(table())
    for setting in itertools.product([False, True], repeat=2):
        assert not run(model, *setting)
        with averaging_by_hand([plain]):
            assert run(plain, *setting)
        assert_close(gradients(model), gradients(plain))


@on_ranks(2, ["shm"])
def test_they_add_up_with_any_other_gradient():
    ids = torch.full([100], 7)
    others = [
        lambda w: w.sum(),  # In bfloat16, beside this no single lookup's term would count.
        lambda w: w.sgn().sum(),
        lambda w: w.gather(0, ids[None, :WIDTH], sparse_grad=True).sum(),
    ]
    for dtype, other in itertools.product([torch.bfloat16, torch.float32], others):
        model, plain = twins(nn.Embedding(2 * ROWS, WIDTH, dtype=dtype))
        for table in model, plain:
            (table(ids).sum() / 512 + other(table.weight)).backward()
        assert_close(gradients(model), gradients(plain))


@on_ranks(2, ["shm"])
def test_those_rows_are_a_copy_and_add_up_in_any_dtype():
    def run(model):
        ids = torch.tensor([1, 5 + dist.get_rank()])
        other = torch.ones(2, WIDTH, dtype=model.weight.dtype, requires_grad=True) * 1
        other.register_hook(lambda grad: grad.zero_())
        (((other + model(ids)) * 2).sum() + model(ids).sum()).backward()
        model(torch.tensor(3)).sum().backward()
        return gradients(model)

    for dtype in torch.float32, torch.bfloat16, torch.float16:
        model, plain = twins(nn.Embedding(2 * ROWS, WIDTH, padding_idx=0, dtype=dtype))
        with averaging_by_hand([plain]):
            expected = run(plain)
        assert_close(run(model), expected)


@on_ranks(2, ["shm"])
def test_whatever_looks_at_that_gradient_sees_it_dense():
    def seen_in(model):
        seen, ids = [], torch.tensor([1, 5])
        with OpLog() as log:
            backward(model, 0)
        seen += torch.autograd.grad(model(ids).sum(), model.weight)
        (out := model(ids)).grad_fn.register_hook(lambda grads, _: seen.extend(grads))
        out.sum().backward()
        model.weight.register_hook(seen.append)
        backward(model, 1)
        assert all(grad.layout == torch.strided for grad in seen)
        return [grad.clone() for grad in seen], [op for op, _ in log.ops if "embedding" in op]

    model, plain = twins(table())
    got = seen_in(model)
    with averaging_by_hand([plain]):
        want = seen_in(plain)
    assert_close((got[0], gradients(model)), (want[0], gradients(plain)))
    assert got[1] == want[1]


def run_program(model, seed, no_sync):
    """Each rank draws its own reads and graphs, and all draw the same writes and steps."""
    together, alone = random.Random(seed), random.Random(f"{seed} {dist.get_rank()}")
    optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5), []
    weight = model.weight
    draw = lambda: torch.tensor(alone.choices(range(ROWS), k=alone.choice([2, 30, 2000])))
    look_up = lambda: model(draw().to(weight.device)).tanh().mean()
    seed_of_loss = lambda: torch.ones((), requires_grad=True).to(weight.device)
    tied_head = lambda: F.linear(model(draw()[:2].to(weight.device)), weight).tanh().mean()
    terms = [look_up] * 6 + [lambda: weight[alone.randrange(ROWS)].sum(), tied_head]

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


def check_programs(seeds):
    row_reads = 0
    for seed in seeds:
        model = copy.deepcopy(plain := table().to(rank_device()))
        with averaging_by_hand([plain]):
            expected = run_program(plain, seed, torch.enable_grad)
        lazyshard.shard(model)
        got = run_program(model, seed, lambda model=model: lazyshard.no_sync(model))
        assert_close(got, expected, msg=f"seed {seed}: {{}}".format)
        row_reads += lazyshard.stats(model).row_reads
    return row_reads


@pytest.mark.parametrize(
    ("size", "device", "transport"),
    [
        (3, "cpu", "c10d"),
        (3, "cpu", "shm"),
        (4, "cpu", "c10d"),
        (2, "sim", "peer"),
        (3, "sim", "c10d"),
    ],
)
def test_random_programs_give_the_unsharded_answer(world, size, device, transport):
    seeds = range(100 * size, 100 * size + 8)
    row_reads = world(size, device).run(check_programs, seeds, transport=transport)
    assert any(row_reads) == ((device, transport) != ("sim", "c10d"))  # It reads none in training.
