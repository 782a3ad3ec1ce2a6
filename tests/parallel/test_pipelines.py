"""Sharded stages under torch's schedules match the same pipeline with averaged gradients."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from cases.common import seeded
from dispatch.test_modes import OpLog
from ranks import on_ranks
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from twins import gradients, weights

import lazyshard
from parallel.common import assert_same_ops

SINGLE = "GPipe", "1F1B"
LOOPED = "LoopedBFS", "Interleaved1F1B", "InterleavedZeroBubble"
V_SHAPED = "ZBVZeroBubble", "DualPipeV"
WHOLE_AND_SPLIT = "1F1B", "ZBVZeroBubble"


class Stage(nn.Module):
    def __init__(self, recomputes=False):
        super().__init__()
        self.recomputes = recomputes
        self.body = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.LayerNorm(7), nn.Linear(7, 5))
        self.body[2].bias.requires_grad_(False)

    def forward(self, x):
        y = checkpoint(self.body, x, use_reentrant=False) if self.recomputes else self.body(x)
        return (x + y).float()


@functools.cache
def mesh():
    return init_device_mesh("cpu", (2, dist.get_world_size() // 2), mesh_dim_names=("pp", "dp"))


class Pipeline:
    """This rank's stages. Unless `wrap` shards them, their gradients are averaged by hand."""

    def __init__(self, name, wrap=None, micro_batches=4, ties=False, **stage_options):
        rank, self.group = mesh()["pp"].get_local_rank(), mesh().get_group("dp")
        indices = [rank] if name in SINGLE else [rank, rank + 2 if name in LOOPED else 3 - rank]
        torch.manual_seed(rank)
        self.model = nn.ModuleList(Stage(**stage_options) for _ in indices)
        if ties:
            self.model[1].body[0].weight = self.model[0].body[0].weight
        self.is_plain = wrap is None
        modules = [wrap(module, self.group) if wrap else module for module in self.model]
        stages = [
            pipelining.PipelineStage(
                module, index, 2 * len(indices), torch.device("cpu"), group=mesh().get_group("pp")
            )
            for module, index in zip(modules, indices)
        ]
        schedule = getattr(pipelining, f"Schedule{name}")
        self.schedule = schedule(
            stages[0] if name in SINGLE else stages, micro_batches, loss_fn=F.mse_loss
        )
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.9)
        self.is_first = rank == 0
        self.can_evaluate = name not in V_SHAPED  # torch's own eval raises under those.

    def run(self, step, method="step"):
        x, y = torch.randn(2, 8, 5, generator=seeded(step * 10 + self.group.rank()))
        losses = []
        getattr(self.schedule, method)(*[x][: self.is_first], target=y, losses=losses)
        for p in self.model.parameters() if self.is_plain else ():
            if p.grad is not None:
                dist.all_reduce(p.grad.div_(self.group.size()), group=self.group)
        return [loss.detach() for loss in losses]

    def train(self):
        optimizer, seen = self.optimizer, []
        for step in range(4):
            seen.append(self.run(step))
            if step == 1:
                continue  # The next one adds to these gradients.
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
            seen.append(gradients(self.model))
            optimizer.step()
            optimizer.zero_grad(set_to_none=step == 0)
        with torch.no_grad():
            return seen, self.run(4, "eval") if self.can_evaluate else [], weights(self.model)


def sharding(**options):
    return lambda module, group: lazyshard.shard(module, group=group, **options)


def assert_matches(name, wrap, tolerance=1e-5, **options):
    sharded = Pipeline(name, wrap, **options)
    expected = Pipeline(name, **options).train()
    assert_close(sharded.train(), expected, atol=tolerance, rtol=tolerance)
    assert all(lazyshard.is_sharded(p.grad) for p in sharded.model.parameters() if p.requires_grad)
    assert all(lazyshard.stats(module).private_bytes == 0 for module in sharded.model)


def check_schedule(name):
    assert_matches(name, sharding())


@pytest.mark.parametrize("name", [*SINGLE, *LOOPED, *V_SHAPED])
def test_every_schedule(world, transport, name):
    world(4).run(check_schedule, name, transport=transport)


def test_those_are_all_the_schedules():
    known = {f"Schedule{name}" for name in (*SINGLE, *LOOPED, *V_SHAPED)}
    assert {name for name in pipelining.__all__ if name.startswith("Schedule")} == known


@pytest.mark.core
@on_ranks(4)
def test_a_step_reduces_no_more_than_one_backward_does():
    one = sharding()(Stage(), mesh().get_group("dp"))
    one(torch.ones(5)).sum().backward()
    for name in "1F1B", "InterleavedZeroBubble":  # torch 2.11 has no V shape over gloo.
        pipeline = Pipeline(name, sharding(), micro_batches=8)
        pipeline.run(0)
        buckets = sum(lazyshard.stats(module).reductions for module in pipeline.model)
        assert 0 < buckets <= len(pipeline.model) * lazyshard.stats(one).reductions


@on_ranks(4, ["shm"])
def test_with_other_options():
    precision = lazyshard.MixedPrecision(torch.float64)
    for name in WHOLE_AND_SPLIT:
        assert_matches(name, sharding(mixed_precision=precision), recomputes=True)
        assert_matches(name, sharding(strategy="no_shard"))
        assert_matches(name, lambda m, g: lazyshard.DistributedDataParallel(m, process_group=g))


@on_ranks(4, ["shm"])
def test_a_weight_that_two_stages_of_a_rank_share():
    assert_matches("ZBVZeroBubble", sharding(), ties=True)


@on_ranks(4, ["shm"])
def test_no_sync_around_a_step_puts_the_reduction_off():
    for name in WHOLE_AND_SPLIT:
        plain, sharded = Pipeline(name), Pipeline(name, sharding())
        with lazyshard.no_sync(sharded.model):
            sharded.run(0)
        assert all(lazyshard.stats(module).reductions == 0 for module in sharded.model)
        sharded.run(1)
        plain.run(0)
        plain.run(1)
        assert_close(gradients(sharded.model), gradients(plain.model))


@on_ranks(4, ["shm"])
def test_stepping_in_backward_steps_once_with_the_scaled_gradients():
    for name in WHOLE_AND_SPLIT:
        plain, sharded = Pipeline(name), Pipeline(name, sharding())
        _optimizers = [
            lazyshard.step_in_backward(m, torch.optim.SGD, lr=0.1) for m in sharded.model
        ]
        sharded.run(0)
        plain.run(0)
        torch.optim.SGD(plain.model.parameters(), lr=0.1).step()
        assert_close(weights(sharded.model), weights(plain.model))


@on_ranks(4)
def test_one_rank_reads_a_stage_and_a_pipeline_evaluates_alone():
    plain, sharded = Pipeline("1F1B"), Pipeline("1F1B", sharding())
    sharded.run(0)
    if sharded.group.rank() == 0:
        assert_close(weights(sharded.model), weights(plain.model))
        plain.is_plain = False
        with torch.no_grad():
            assert_close(sharded.run(1, "eval"), plain.run(1, "eval"))
    dist.barrier()


@on_ranks(4, ["shm"])
def test_a_mode_sees_the_ops_of_the_unsharded_pipeline():
    def ops(pipeline):
        pipeline.is_plain = False
        pipeline.run(0)
        pipeline.model.zero_grad()
        with OpLog() as log:
            pipeline.run(1)
        return log.ops

    for name, order in zip(WHOLE_AND_SPLIT, [list, sorted]):  # A split backward iterates a set.
        assert_same_ops(order(ops(Pipeline(name, sharding()))), order(ops(Pipeline(name))))


def check_resuming(folder):
    saved = Pipeline("1F1B", sharding())
    saved.train()
    share = sum(-(-p.numel() // 2) * p.itemsize for p in saved.model.parameters())
    assert sum(lazyshard.local_shard(p).nbytes for p in saved.model.parameters()) <= share
    folder = folder / f"stage-{mesh()['pp'].get_local_rank()}"
    lazyshard.save(folder, saved.model, saved.optimizer)
    alone, _ = dist.new_subgroups(1)
    for group in alone, None:
        other = nn.ModuleList([lazyshard.shard(Stage(), group=group)])
        optimizer = torch.optim.SGD(other.parameters(), lr=1.0)
        lazyshard.load(folder if group else folder.with_name("stage-0"), other, optimizer)
        if group or saved.is_first:
            assert_close(weights(other), weights(saved.model))
            assert_close(optimizer.state_dict()["state"], saved.optimizer.state_dict()["state"])
            assert all(lazyshard.is_sharded(s["momentum_buffer"]) for s in optimizer.state.values())


def test_a_stage_holds_half_its_bytes_and_resumes_at_another_size(world, tmp_path):
    world(4).run(check_resuming, tmp_path)
