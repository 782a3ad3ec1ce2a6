"""A large table's gradient travels as rows, and has the values of the dense one."""

import itertools

import pytest
import sim
import torch
import torch.distributed as dist
import torch.nn.functional as F
from cases.common import seeded
from dispatch.test_modes import OpLog
from everywhere import under
from features import options_for
from parity import averaging_by_hand
from ranks import on_ranks, rank_device
from torch import nn
from torch.testing import assert_close
from twins import gradients, weights

import lazyshard
from runtime.test_rows import ROWS, WIDTH, table, twins
from runtime.test_traffic import cost

LAYOUTS = [
    (1, "cpu", "c10d", ""),
    (1, "sim", "c10d", ""),
    (3, "cpu", "c10d", ""),
    (3, "cpu", "shm", ""),
    (3, "sim", "c10d", ""),
    (3, "sim", "peer", ""),
    (3, "sim", "c10d", "offload"),
    (2, "cpu", "c10d", "no_shard"),
    (4, "cpu", "shm", "hybrid"),
    (4, "sim", "peer", "hybrid"),
    (4, "sim", "c10d", "hybrid"),
    (4, "sim", "c10d", "hybrid+offload"),
]


def backward(model, seed):
    ids = torch.randint(ROWS, (2, 9), generator=seeded(seed + 100 * dist.get_rank()))
    ids[0, :4] = torch.tensor([0, 0, ROWS // 3, 2 * ROWS // 3])
    ids = ids[:, : 9 - dist.get_rank()].to(rank_device())
    (model(ids).square().sum() + model(ids[0]).sum()).backward()


def whole_gradients(action):
    """Each starts as zeros."""
    with torch.profiler.profile(record_shapes=True) as profile:
        action()
    fills = [event for event in profile.events() if event.name == "aten::zero_"]
    return [event.input_shapes for event in fills if event.input_shapes[0] == [ROWS, WIDTH]]


@under(*LAYOUTS)
def test_a_tables_gradient_takes_no_bucket(features):
    for options in {}, dict(padding_idx=0), dict(padding_idx=0, scale_grad_by_freq=True):
        model, plain = twins(nn.Embedding(ROWS, WIDTH, **options), **options_for(features, None))
        for seed in range(2):  # The second adds to the first.
            backward(model, seed)
            with averaging_by_hand([plain]):
                backward(plain, seed)
            assert_close(gradients(model), gradients(plain))
        assert lazyshard.is_sharded(model.weight.grad) and lazyshard.stats(model).reductions == 0


@under(*LAYOUTS[2:])
def test_only_some_ranks_need_look_anything_up(features):
    model, plain = twins(table(), **options_for(features, None))
    ids = torch.tensor([ROWS - 1, 4] if dist.get_rank() == 0 else [], dtype=torch.long)
    model(ids.to(rank_device())).sum().backward()
    with averaging_by_hand([plain]):
        plain(ids.to(rank_device())).sum().backward()
    assert_close(gradients(model), gradients(plain))
    assert lazyshard.stats(model).reductions == 0


def other_lookups():
    ids = torch.tensor([7, ROWS // 3, 7, 0, ROWS - 1 - dist.get_rank(), 9, 7]).to(rank_device())
    starts = torch.tensor([0, 3, 3, 6]).to(ids.device)  # One bag is empty, and one is all padding.
    bag = lambda w, ids=ids, starts=starts, **options: F.embedding_bag(ids, w, starts, **options)
    for mode, padding in itertools.product(["sum", "mean", "max"], [None, 7]):
        yield lambda w, mode=mode, padding=padding: bag(w, mode=mode, padding_idx=padding)
    yield lambda w: bag(w, ids.int(), starts.int(), mode="max")
    yield lambda w: bag(w, ids[:6], include_last_offset=True)
    yield lambda w: bag(w, ids[:6].view(2, 3), None)
    yield lambda w: bag(w, ids[:0], starts[:1])
    yield lambda w: bag(w, mode="sum", per_sample_weights=ids.float().sin().requires_grad_())
    yield lambda w: bag(w, scale_grad_by_freq=True, padding_idx=9)
    yield lambda w: w.index_select(0, ids)
    yield lambda w: w.index_select(-2, ids[0].int())


@under((3, "cpu", "c10d", ""), (3, "sim", "peer", ""))
def test_bags_and_index_select_give_rows_too(features):
    model, plain = twins(table())
    for look_up in other_lookups():
        losses = [look_up(each.weight).sin().sum() for each in (model, plain)]
        assert not whole_gradients(losses[0].backward)
        with averaging_by_hand([plain]):
            assert whole_gradients(losses[1].backward)
        assert_close(gradients(model), gradients(plain))
    assert lazyshard.stats(model).reductions == 0


@on_ranks(2, ["c10d"], "sim")
def test_a_bags_weights_may_be_sharded():
    model, plain = twins(nn.ParameterList([torch.randn(ROWS, WIDTH), torch.randn(1, 3)]))
    ids = torch.tensor([[3, 3, 5 + dist.get_rank()]]).to(rank_device())
    for rows in ROWS, 9:  # The second is no large table.
        for each in model, plain:
            weight = each[0] if rows == ROWS else each[0][:rows] * 1
            out = F.embedding_bag(ids, weight, mode="sum", per_sample_weights=each[1])
            with averaging_by_hand([plain] if each is plain else []):
                out.sum().backward()
        assert_close(gradients(model), gradients(plain))


@on_ranks(1, ["c10d"])
def test_the_backward_of_a_plain_lookup_compiles_with_dynamic_shapes():
    lazyshard.shard(nn.Linear(1, 1))
    weight = nn.Parameter(torch.randn(20, 4))
    for look_up in (
        lambda w, ids: F.embedding(ids, w).sum(),
        lambda w, ids: F.embedding_bag(ids, w, torch.tensor([0, 2])).sum(),
        lambda w, ids: w.index_select(0, ids).sum(),
    ):
        torch.compiler.reset()
        grad = torch.func.grad(look_up)
        compiled = torch.compile(grad, fullgraph=True, backend="aot_eager")
        for ids in torch.arange(5), torch.arange(7):
            assert_close(compiled(weight, ids), grad(weight, ids))


@on_ranks(2, ["shm"])
def test_a_bag_that_is_to_be_sparse_gives_the_same_rows():
    ids = torch.tensor([[3, 3, 5 + dist.get_rank()]])
    model, plain = twins(table())
    F.embedding_bag(ids, model.weight, sparse=True).sum().backward()
    with averaging_by_hand([plain]):
        F.embedding_bag(ids, plain.weight).sum().backward()
    assert_close(gradients(model), gradients(plain))
    assert lazyshard.stats(model).reductions == 0


@on_ranks(2, ["shm"])
def test_what_is_no_lookup_of_a_few_rows_keeps_its_bucket():
    many = torch.arange(ROWS // 2).view(1, -1)
    for use in (
        lambda w: F.embedding_bag(many, w),
        lambda w: F.embedding_bag(many, w) + F.embedding_bag(many[:, :2], w),
        lambda w: w.index_select(1, many[0, :2]),
    ):
        model, plain = twins(table())
        with torch.profiler.profile() as profile:
            use(model.weight).sum().backward()
        assert not any("reduce rows" in event.name for event in profile.events())
        with averaging_by_hand([plain]):
            use(plain.weight).sum().backward()
        assert_close(gradients(model), gradients(plain))


class Watched(nn.Embedding):
    hook = None

    def forward(self, ids):
        if self.hook:
            self.weight.register_hook(self.hook)
        return super().forward(ids)


@under(*LAYOUTS[2:7])
def test_nor_does_it_under_mixed_precision(features):
    precision = lazyshard.MixedPrecision(torch.bfloat16)
    options = options_for(features, None)
    model, plain = twins(Watched(ROWS, WIDTH), mixed_precision=precision, **options)
    ids, seen = torch.tensor([1, ROWS // 3, ROWS - 1 - dist.get_rank()]).to(rank_device()), []
    for model.hook in None, seen.append:  # On the cast.
        model(ids).sum().backward()
        assert (lazyshard.stats(model).reductions == 0) == (not model.hook)
        with averaging_by_hand([plain]):
            plain(ids).sum().backward()
        assert_close(gradients(model), gradients(plain), rtol=1e-2, atol=0)
    assert [grad.sum().item() for grad in seen] == [len(ids) * WIDTH]


def mean_of(terms, dtype, grad_dtype=None, repeats=1, **options):
    """Of the ranks' `terms`, as gradients of one row."""
    model, _ = twins(nn.Embedding(2 * ROWS, WIDTH, dtype=dtype), **options)
    model.weight.grad_dtype = grad_dtype or dtype
    (
        model(torch.tensor([ROWS] * repeats).to(rank_device())) * terms[dist.get_rank()]
    ).sum().backward()
    assert lazyshard.stats(model).reductions == 0
    (grad,) = gradients(model)
    assert grad.dtype == (grad_dtype or dtype) and grad.count_nonzero() == WIDTH
    return grad[ROWS].unique().item()


@under((4, "cpu", "c10d", ""), (4, "sim", "peer", ""), (4, "sim", "c10d", "offload"))
def test_rows_add_up_in_a_dtype_that_is_wide_enough(features):
    options = options_for(features, None)
    terms = [256, 1, 1, 0]  # In bfloat16, 256 + 1 is 256.
    wider = lazyshard.MixedPrecision(reduce_dtype=torch.float32)
    assert mean_of(terms, torch.bfloat16, mixed_precision=wider, **options) == 258 / 4
    assert mean_of([256, 1, 0, 0], torch.bfloat16, torch.float32, **options) == 257 / 4
    assert mean_of([4, 0, 2, 2], torch.float32, torch.bfloat16, **options) == 2
    assert mean_of([49152] * 4, torch.float16, **options) == 49152  # Their sum overflows.
    assert mean_of([2**-24] * 4, torch.float16, repeats=64, **options) == 2**-18
    assert mean_of([1] * 4, torch.float32, torch.bfloat16, repeats=512, **options) == 512


@on_ranks(2, ["shm"])
def test_lookups_add_up_in_grad_dtype_where_the_gradient_is_dense_too():
    for is_tied_here in True, dist.get_rank() == 0:
        model, plain = twins(nn.Embedding(2 * ROWS, WIDTH, dtype=torch.bfloat16))
        for each in model, plain:
            each.weight.grad_dtype = torch.float32
            terms = [each(torch.tensor(7)).sum() for _ in range(300)]
            with averaging_by_hand([plain] if each is plain else []):
                sum(terms, each.weight.sum() if is_tied_here else 0).backward()
        assert_close(gradients(model), gradients(plain))


class Tables(nn.ModuleList):
    """The second is looked up late in the forward, and the third by the first rank alone."""

    def __init__(self):
        super().__init__([table(), table(), table(), nn.Linear(WIDTH, WIDTH)])

    def forward(self, ids, early=lambda grad: None):
        (h := self[0](ids)).register_hook(early)
        h = self[3](h)
        if dist.get_rank() == 0:
            h = h + self[2](ids)
        return (h * self[1](ids)).tanh().sum()


@under(*LAYOUTS[2:])
def test_a_table_is_stepped_inside_backward_from_its_rows(features):
    model, plain = twins(Tables(), **options_for(features, None))
    _optimizer = lazyshard.step_in_backward(model, torch.optim.SGD, lr=0.1, momentum=0.5)
    stock = torch.optim.SGD(plain.parameters(), lr=0.1, momentum=0.5)
    for step in range(3):
        ids = torch.tensor([step, ROWS // 3, ROWS - 1 - dist.get_rank()]).to(rank_device())
        versions = [model[1].weight._version]
        loss = model(ids, lambda _, seen=versions: seen.append(model[1].weight._version))
        assert not whole_gradients(loss.backward)
        assert versions[1] > versions[0] and gradients(model) == [None] * 5
        with averaging_by_hand([plain]):
            plain(ids).backward()
        stock.step()
        stock.zero_grad()
    assert_close(weights(model), weights(plain))


@on_ranks(2)
def test_a_table_that_one_rank_watches_is_stepped_at_the_end():
    model, plain = twins(Tables())
    _optimizer = lazyshard.step_in_backward(model, torch.optim.SGD, lr=0.1)
    ids = torch.tensor([3, 4 + dist.get_rank()])
    for each in model, plain:
        second = each[1](ids)
        if dist.get_rank() == 1:
            second.grad_fn.register_hook(lambda grads, _: (grads[0] * 2,))
        with averaging_by_hand([plain]):
            (each[3](each[0](ids)) * second).sum().backward()
    torch.optim.SGD(plain.parameters(), lr=0.1).step()
    assert_close(weights(model), weights(plain))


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
    bag = lambda: F.embedding_bag(ids[None], model.weight, padding_idx=2)
    for _ in range(3):
        before = sim.counts()
        figures = cost(model, lambda: (model(ids) + bag()).sum().backward())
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
        for each in model, plain:
            (each(ids).sum() / 512 + other(each.weight)).backward()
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


@under((3, "cpu", "c10d", ""), (4, "cpu", "shm", "hybrid"))
def test_a_backward_may_clear_the_gradient_that_its_rows_add_to(features):
    model, plain = twins(table(), **options_for(features, None))
    for each in model, plain:
        with averaging_by_hand([plain] if each is plain else []):
            backward(each, 0)
            out = each(torch.tensor([1, ROWS - 1 - dist.get_rank()]))
            out.register_hook(lambda _, each=each: each.zero_grad())
            out.sum().backward()
    assert_close(gradients(model), gradients(plain))
