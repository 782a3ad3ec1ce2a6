"""Experts that are sharded over fewer ranks than the dense layers match one unsharded model."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from cases.common import seeded
from ranks import on_ranks, rank_device
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.nn.functional import all_to_all_single
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import lazyshard
from parallel.common import Run, assert_near, assert_same_ops, mesh_of

EXPERTS, WIDTH, TOKENS = 4, 6, 24
STARVED = 2


def exchange(tokens, got, sent, group):
    """Through the host, since the simulator's backend has no all-to-all."""
    output = torch.empty(sum(got), WIDTH)
    return all_to_all_single(output, tokens.cpu(), got, sent, group).to(tokens.device)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.mesh = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH)), None

    def forward(self, tokens, counts):
        """The tokens are sorted by expert."""
        weight = self.weight.to_local() if isinstance(self.weight, DTensor) else self.weight
        apply = lambda tokens, counts: torch.cat(
            [x @ weight[i % len(weight)] for i, x in enumerate(tokens.split(counts.tolist()))]
        )
        if self.mesh is None:
            return apply(tokens, counts)
        group, theirs = self.mesh.get_group(), torch.empty_like(counts, device="cpu")
        dist.all_to_all_single(theirs, counts.cpu(), group=group)
        sent, got = (c.view(group.size(), -1).sum(1).tolist() for c in (counts, theirs))
        return exchange(apply(exchange(tokens, got, sent, group), theirs), sent, got, group)


class Model(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.dense, self.router = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, EXPERTS)
        self.experts = Experts()
        self.router.bias.data = torch.tensor([0.2, 0, -100, 0])
        self.to(rank_device())

    def forward(self, x):
        x = self.dense(x).tanh()
        share, route = self.router(x).softmax(-1).max(-1)
        order = route.argsort()
        mixed = self.experts(x[order], route.bincount(minlength=EXPERTS))
        return x + share[:, None] * mixed[order.argsort()]


def backward(ranks, model, seed):
    batch = torch.randn(TOKENS, WIDTH, generator=seeded(seed)).to(rank_device())
    model(batch.chunk(ranks)[dist.get_rank() % ranks]).square().mean().backward()


def plain_run(seed=0):
    return Run(Model(seed), functools.partial(backward, 1))


def parallelized(mesh, seed=0):
    model = Model(seed)
    weight = model.experts.weight.detach()
    placed = distribute_tensor(weight, mesh["mp"], [Shard(0)], src_data_rank=None)
    model.experts.weight, model.experts.mesh = nn.Parameter(placed), mesh["mp"]
    return model


def sharded_run(shape=(2, 2), seed=0, model=None, wrap=lazyshard.shard):
    mesh = mesh_of(*shape)
    model = model or parallelized(mesh, seed)
    lazyshard.shard(model.experts, group=mesh["dp"])
    return Run(wrap(model), functools.partial(backward, dist.get_world_size()))


def check_parity():
    size = dist.get_world_size()
    run, (seen, weights) = sharded_run((size // 2, 2)), plain_run().train()
    assert_near(run.train(), (seen, weights))
    assert [bool(grad.any()) for grad in seen[1][-1]] == [i != STARVED for i in range(EXPERTS)]
    for p, moment in zip(run.model.parameters(), run.moments()):
        for tensor in p, moment:
            assert lazyshard.local_shard(tensor).numel() <= -(-p.numel() // size)


@pytest.mark.parametrize(
    ("size", "device", "transport"),
    [
        (4, "cpu", "c10d"),
        (4, "cpu", "shm"),
        (4, "sim", "c10d"),
        (4, "sim", "peer"),
        pytest.param(6, "cpu", "shm", marks=pytest.mark.extra),
    ],
)
def test_uneven_routing_and_an_expert_with_no_token(world, size, device, transport):
    world(size, device).run(check_parity, transport=transport)


@on_ranks(4, ["shm"])
def test_a_mode_sees_the_ops_of_the_unsharded_model():
    run = sharded_run()
    other = Run(parallelized(mesh_of(2, 2)), run.backward)
    for group in run.optimizer.param_groups + other.optimizer.param_groups:
        group["lr"] = 0  # So that both route alike.
    assert_same_ops(run.ops(), other.ops())


@on_ranks(4)
def test_one_rank_reads_its_experts_and_the_dense_layers():
    plain, run = plain_run(), sharded_run()
    plain.train(), run.train()
    if dist.get_rank() == 3:
        assert_near(run.model.experts.weight.to_local() + 0, plain.model.experts.weight[2:] + 0)
        assert_near(run.model.dense.weight + 0, plain.model.dense.weight + 0)
    dist.barrier()


@on_ranks(4, ["shm"])
def test_after_a_move_and_under_the_ddp_wrapper():
    expected = plain_run().train()
    run = sharded_run()
    run.backward(run.model, 0)
    run.model.zero_grad()
    run.model.to("cpu")
    assert_near(run.train(), expected)
    assert_near(sharded_run(wrap=lazyshard.DistributedDataParallel).train()[0], expected[0])


@on_ranks(4, ["shm"])
def test_a_part_over_more_ranks_than_the_model_is_refused():
    model = Model()
    lazyshard.shard(model.experts)
    with pytest.raises(ValueError, match="'experts.weight' is already sharded over another group"):
        lazyshard.shard(model, group=mesh_of(2, 2)["dp"])


def check_resuming(folder):
    plain, run = plain_run(), sharded_run()
    plain.train(range(2)), run.train(range(2))
    run.save(folder / "ours")
    theirs = parallelized(mesh_of(2, 2), seed=1)
    fully_shard(theirs.experts, mesh=mesh_of(2, 2)["dp"])
    dcp.load(state := {"model": fully_shard(theirs).state_dict()}, checkpoint_id=folder / "ours")
    assert_near(Run(theirs, None).weights(), plain.weights())
    dcp.save(state, checkpoint_id=folder / "theirs")
    lazyshard.load(folder / "theirs", (back := sharded_run(seed=1)).model)
    assert_near(back.weights(), plain.weights())
    rows = dist.DeviceMesh("cpu", [[0, 2], [1, 3]])  # The dense layers' rows are the experts' too.
    hybrid = sharded_run(seed=1, wrap=functools.partial(lazyshard.shard, group=rows))
    hybrid.load(folder / "ours").save(folder / "ours")
    expected = plain.train([2])
    for shape in (2, 2), (4, 1), (1, 4):
        assert_near(sharded_run(shape, seed=1).load(folder / "ours").train([2]), expected)


def test_a_checkpoint_resumes_on_another_mesh_and_under_fsdp2(world, tmp_path):
    world(4).run(check_resuming, tmp_path, transport="shm")


def check_plain_experts(folder):
    model, plain = Model(), plain_run()
    mesh = model.experts.mesh = mesh_of(2, 2)["mp"]
    own = lambda weight: weight.detach().chunk(2)[mesh.get_local_rank()]
    model.experts.weight = nn.Parameter(own(model.experts.weight).clone())
    with pytest.warns(UserWarning, match="taken for experts"):
        sharded = sharded_run(model=model)
    for run in plain, sharded:
        run.backward(run.model, 0)
    assert_near(model.experts.weight.grad + 0, own(plain.model.experts.weight.grad))
    with pytest.raises(ValueError, match="'model.experts.weight' differs .* make it a DTensor"):
        lazyshard.save(folder, model)
    model.experts.register_buffer(f"of_{mesh.get_local_rank()}", torch.ones(1))
    with pytest.raises(ValueError, match="have different keys"):
        lazyshard.save(folder, model)
    assert not list(folder.glob("*.distcp"))


def test_plain_experts_train_but_are_not_saved_as_one(world, tmp_path):
    world(4).run(check_plain_experts, tmp_path, transport="shm")
