"""Tensor and sequence parallelism beside `shard` match one unsharded model."""

import contextlib
import copy
import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from cases.common import seeded
from ranks import on_ranks, rank_device
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, parallel
from torch.utils.checkpoint import checkpoint

import lazyshard
from parallel.common import Run, assert_near, assert_same_ops, local_bytes, mesh_of, whole

VOCAB, WIDTH = 11, 8  # The first divides by no number of ranks.


class Model(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.norm = nn.Embedding(VOCAB, WIDTH), nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 12), nn.Linear(12, WIDTH)
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)
        self.to(rank_device())

    def forward(self, ids):
        x = self.embed(ids)
        return self.head(x + self.down(self.up(self.norm(x)).tanh()))


def parallelized(mesh, seed=0):
    plan = {
        "embed": parallel.RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "norm": parallel.SequenceParallel(),
        "up": parallel.ColwiseParallel(input_layouts=Shard(1)),
        "down": parallel.RowwiseParallel(output_layouts=Shard(1)),
        "head": parallel.ColwiseParallel(input_layouts=Shard(1), use_local_output=False),
    }
    return parallel.parallelize_module(Model(seed), mesh["mp"], plan, src_data_rank=None)


def backward(mesh, model, seed, call=nn.Module.__call__):
    """With no mesh, the whole batch."""
    batch = torch.randint(VOCAB, (12, 2, 4), generator=seeded(seed)).to(rank_device())
    if mesh:
        batch = batch.chunk(mesh["dp"].size())[mesh["dp"].get_local_rank()]
    with parallel.loss_parallel() if mesh else contextlib.nullcontext():
        logits = call(model, batch[:, 0])
        F.cross_entropy(logits.flatten(0, 1), batch[:, 1].flatten()).backward()


def plain_run(seed=0):
    return Run(Model(seed), functools.partial(backward, None))


def sharded_run(shape=(2, 2), seed=0, optimizer=None, **options):
    mesh = mesh_of(*shape)
    model = lazyshard.shard(parallelized(mesh, seed), group=mesh["dp"], **options)
    return Run(model, functools.partial(backward, mesh), **optimizer or {})


def fsdp2_run(seed):
    mesh = mesh_of(2, 2)
    model = fully_shard(parallelized(mesh, seed), mesh=mesh["dp"])
    return Run(model, functools.partial(backward, mesh))


def check_parity():
    run = sharded_run((dist.get_world_size() // 2, 2))
    assert_near(run.train(), plain_run().train())
    assert all(isinstance(p, DTensor) for p in run.model.parameters())
    assert all(map(lazyshard.is_sharded, [*run.model.parameters(), *run.moments()]))
    assert lazyshard.stats(run.model).private_bytes == 0


@pytest.mark.parametrize(
    ("size", "device", "transport"),
    [
        pytest.param(4, "cpu", "c10d", marks=pytest.mark.core),
        (4, "cpu", "shm"),
        (4, "cpu", "_backend"),
        (4, "sim", "c10d"),
        (4, "sim", "peer"),
        pytest.param(6, "cpu", "shm", marks=pytest.mark.extra),
    ],
)
def test_with_loss_parallel_and_clipping(world, size, device, transport):
    world(size, device).run(check_parity, transport=transport)


@on_ranks(4, ["shm"])
def test_with_other_options():
    expected = plain_run().train()
    for options in (
        dict(strategy="shard_grad_op"),
        dict(strategy="no_shard"),
        dict(mixed_precision=lazyshard.MixedPrecision(torch.float64)),
        dict(optimizer=dict(foreach=True)),
        dict(optimizer=dict(fused=True)),
    ):
        assert_near(sharded_run(**options).train(), expected, msg=f"{options}: {{}}".format)
    run = sharded_run()
    run.backward = functools.partial(
        run.backward, call=functools.partial(checkpoint, use_reentrant=False)
    )
    assert_near(run.train(), expected)


@on_ranks(4)
def test_no_sync_and_stepping_in_backward():
    plain, run = plain_run(), sharded_run()
    _optimizer = lazyshard.step_in_backward(run.model, torch.optim.SGD, lr=0.1)
    for step in range(3):
        with lazyshard.no_sync(run.model) if step == 1 else contextlib.nullcontext():
            run.backward(run.model, step)
        plain.backward(plain.model, step)
        if step != 1:
            torch.optim.SGD(plain.model.parameters(), lr=0.1).step()
            plain.model.zero_grad()
    assert_near(run.weights(), plain.weights())


@on_ranks(4, ["shm"])
def test_a_post_accumulate_hook_sees_the_average():
    plain, run, seen = plain_run(), sharded_run(), []
    for each in run, plain:
        each.model.norm.bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad * 2))
        each.backward(each.model, 0)
    assert_near(whole(seen[0]), seen[1])


@on_ranks(4)
def test_each_rank_holds_half_of_its_local_tensors():
    run = sharded_run()
    run.train(range(1))
    run.backward(run.model, 0)
    parameters = list(run.model.parameters())
    half = local_bytes(parallelized(mesh_of(2, 2)).parameters()) / 2
    for tensors in parameters, [p.grad for p in parameters], run.moments():
        assert sum(lazyshard.local_shard(t).nbytes for t in tensors) == half


@on_ranks(4, ["shm"])
def test_a_mode_sees_the_ops_of_the_unsharded_model():
    run = sharded_run()
    assert_same_ops(run.ops(), Run(parallelized(mesh_of(2, 2)), run.backward).ops())


@on_ranks(4)
def test_one_rank_reads_and_one_replica_evaluates():
    plain, run = plain_run(), sharded_run()
    plain.train(), run.train()
    ids = torch.arange(8).view(2, 4)
    if dist.get_rank() == 3:
        assert_near(run.model.up.weight.to_local() + 0, plain.model.up.weight[6:] + 0)
    if mesh_of(2, 2)["dp"].get_local_rank() == 0:
        with torch.no_grad():
            assert_near(run.model(ids).full_tensor(), plain.model(ids))
    dist.barrier()


@on_ranks(4, ["shm"])
def test_summon_copy_and_unshard():
    plain, run = plain_run(), sharded_run()
    with lazyshard.summon_full_params(run.model), torch.no_grad():
        assert not lazyshard.is_sharded(run.model.up.weight)
        for model in run.model, plain.model:
            model.up.weight.mul_(2)
    assert_near(whole(copy.deepcopy(run.model.up.weight)), whole(plain.model.up.weight))
    for each in run, plain:
        each.backward(each.model, 0)
    lazyshard.unshard(run.model)
    for got, want in zip(run.model.parameters(), plain.model.parameters()):
        assert not lazyshard.is_sharded(got) and not lazyshard.is_sharded(got.grad)
        assert_near((whole(got), whole(got.grad)), (want.detach(), want.grad))


@on_ranks(4, ["shm"])
def test_a_model_on_the_meta_device():
    mesh, plain = mesh_of(2, 2), plain_run()
    model = parallel.parallelize_module(
        nn.Linear(WIDTH, 12, device="meta"), mesh["mp"], parallel.ColwiseParallel()
    )
    lazyshard.shard(model, group=mesh["dp"], device="cpu")
    with torch.no_grad():
        for p, value in zip(model.parameters(), plain.model.up.parameters()):
            p.copy_(distribute_tensor(value.detach(), mesh["mp"], p.placements))
    x = torch.ones(WIDTH)
    assert_near(model(x) + 0, plain.model.up(x).chunk(2)[mesh["mp"].get_local_rank()])


def check_resuming(folder):
    plain, run = plain_run(), sharded_run()
    plain.train(range(2)), run.train(range(2))
    lazyshard.save(folder / "split", run.model, run.optimizer, extra={}, background=True)
    run.train([2])
    lazyshard.save(folder / "plain", plain.model, plain.optimizer)
    expected = plain.train([2])
    for shape, name in ((2, 2), "split"), ((4, 1), "split"), ((1, 4), "split"), ((2, 2), "plain"):
        resumed = sharded_run(shape, seed=1).load(folder / name)
        assert all(map(lazyshard.is_sharded, resumed.moments()))
        assert_near(resumed.train([2]), expected)
    assert_near(plain_run(seed=1).load(folder / "split").train([2]), expected)


@pytest.mark.parametrize(("device", "transport"), [("cpu", "shm"), ("sim", "c10d")])
def test_a_checkpoint_resumes_on_another_mesh(world, tmp_path, device, transport):
    world(4, device).run(check_resuming, tmp_path, transport=transport)


def check_exchange_with_fsdp2(folder):
    def state_of(run):
        return dict(zip(("model", "optimizer"), get_state_dict(run.model, run.optimizer)))

    def load(run, name):
        dcp.load(state := state_of(run), checkpoint_id=folder / name)
        weights, moments = state.values()
        set_state_dict(run.model, run.optimizer, model_state_dict=weights, optim_state_dict=moments)
        return run

    plain, ours, theirs = plain_run(), sharded_run(), fsdp2_run(0)
    for run in plain, ours, theirs:
        run.train(range(1))
    ours.save(folder / "save")
    dcp.save(state_of(ours), checkpoint_id=folder / "dcp")
    dcp.async_save(state_of(ours), checkpoint_id=folder / "async").result()
    dcp.save(state_of(theirs), checkpoint_id=folder / "fsdp2")
    expected = plain.train([1])
    for name in "save", "dcp", "async":
        assert_near(load(fsdp2_run(1), name).train([1]), expected)
    assert_near(load(sharded_run(seed=1), "fsdp2").train([1]), expected)
    assert_near(sharded_run(seed=1).load(folder / "fsdp2").train([1]), expected)


def test_checkpoints_go_to_and_from_fsdp2(world, tmp_path):
    world(4).run(check_exchange_with_fsdp2, tmp_path, transport="shm")


@on_ranks(4, ["shm"])
def test_what_cannot_work_is_refused_by_name():
    mesh = mesh_of(2, 2)
    for group in None, mesh["mp"]:
        with pytest.raises(ValueError, match=r"'embed.weight' is a DTensor .* group=mesh\['dp'\]"):
            lazyshard.shard(parallelized(mesh), group=group)
    model = nn.Linear(4, 4)
    model.bias = nn.Parameter(DTensor.from_local(torch.ones(4), mesh["mp"], [Partial()]))
    with pytest.raises(ValueError, match="'bias' is a DTensor that is partial"):
        lazyshard.shard(model, group=mesh["dp"])
    placement = Shard(mesh["dp"].get_local_rank())
    model = nn.Linear(4, 4)
    model.weight = nn.Parameter(distribute_tensor(torch.ones(4, 4), mesh["mp"], [placement]))
    with pytest.raises(ValueError, match="'weight'.*Shard"):
        lazyshard.shard(model, group=mesh["dp"])
