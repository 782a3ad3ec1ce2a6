"""The example's Llama on a 2 x 2 x 2 mesh matches the same model on one rank."""

import functools
import runpy
import types

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from dispatch.test_modes import OpLog
from integrations.common import as_under_torchrun
from launch import ROOT, run_example
from ranks import Ranks
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import lazyshard
from parallel.common import assert_near, assert_same_ops, local_bytes, whole

STEPS = 4


@functools.cache
def example():
    return types.SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / "llama_3d.py")))


@functools.cache
def mesh_of(shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("pp", "dp", "tp"))


@pytest.fixture(scope="module")
def ranks():
    with Ranks(8) as eight:
        yield eight


def on_one_rank(steps, **options):
    """The model after `steps`, and its losses."""
    model, losses = example().llama(), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=example().LEARNING_RATE, **options)
    for step in range(1, steps + 1):
        inputs, targets = example().batch(step)
        (loss := example().loss_of(model(inputs), targets)).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return model, losses


def run_on_a_rank():
    with as_under_torchrun():
        return run_example("llama_3d", "--steps", STEPS)


def test_a_small_llama(ranks):
    output = "".join(ranks.run(run_on_a_rank, transport="auto", seconds=180))
    losses = [float(line.split()[-1]) for line in output.splitlines()]
    assert losses == pytest.approx(on_one_rank(STEPS)[1], abs=1e-4) and losses[-1] < losses[0]


def with_lazyshard(model, mesh):
    lazyshard.shard(model, group=mesh)


def with_fsdp2(model, mesh):
    fully_shard(model, mesh=mesh)


class Job:
    """This rank's stage."""

    def __init__(self, shard=with_lazyshard, shape=(2, 2, 2)):
        self.mesh = mesh = mesh_of(shape)
        self.index, middle = mesh["pp"].get_local_rank(), 1 + example().LAYERS // 2
        self.model = example().llama()[slice(middle, None) if self.index else slice(middle)]
        for layer in self.model:
            example().parallelize(layer, mesh["tp"])
        if shard:
            shard(self.model, mesh["dp"])
        rate = example().LEARNING_RATE
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=rate, eps=1e-3)
        device, group = torch.device("cpu"), mesh.get_group("pp")
        stage = PipelineStage(self.model, self.index, 2, device, group=group)
        self.schedule = Schedule1F1B(stage, 2, loss_fn=example().loss_of)

    def backward(self, step):
        copies = self.mesh["dp"]
        inputs, targets = (
            part.chunk(copies.size())[copies.get_local_rank()] for part in example().batch(step)
        )
        self.schedule.step(target=targets) if self.index else self.schedule.step(inputs)

    def step(self, step):
        self.backward(step)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return self

    def state(self):
        return dict(zip(("model", "optimizer"), get_state_dict(self.model, self.optimizer)))

    def assert_matches(self, plain):
        for name, p in self.model.named_parameters():
            assert_near(whole(p), plain.get_parameter(name).detach())


def check_bytes_modes_and_a_lone_read():
    def ops(job):
        with OpLog() as log:
            job.step(2)
        return log.ops

    job, unsharded = Job().step(1), Job(shard=None).step(1)
    assert_same_ops(ops(job), ops(unsharded))
    job.backward(3)
    parameters = list(job.model.parameters())
    moments = [state["exp_avg"] for state in job.optimizer.state.values()]
    for tensors in parameters, [p.grad for p in parameters], moments:
        own = sum(lazyshard.local_shard(t).nbytes for t in tensors)
        assert 2 * own == local_bytes(unsharded.model.parameters())
    if dist.get_rank() == 7:
        head = on_one_rank(2, eps=1e-3)[0][-1].weight
        assert_near(job.model[-1].weight.to_local() + 0, head.chunk(2)[1] + 0)
    dist.barrier()


@pytest.mark.extra
def test_bytes_modes_and_a_lone_read(ranks, transport):
    ranks.run(check_bytes_modes_and_a_lone_read, transport=transport, seconds=180)


def check_checkpoints(folder):
    ours, theirs, expected = Job().step(1), Job(with_fsdp2).step(1), on_one_rank(2, eps=1e-3)[0]
    stage = folder / f"stage-{ours.index}"
    lazyshard.save(stage, ours.model, ours.optimizer)
    for shape in (2, 4, 1), (2, 1, 4):
        resumed = Job(shape=shape)
        lazyshard.load(stage, resumed.model, resumed.optimizer)
        resumed.step(2).assert_matches(expected)

    def by_stage(job):  # The stages' optimizers would share the key of their groups.
        return {str(job.index): job.state()}

    for source, shard in (ours, with_fsdp2), (theirs, with_lazyshard):
        dcp.save(by_stage(source), checkpoint_id=folder / shard.__name__)
        dcp.load(state := by_stage(job := Job(shard)), checkpoint_id=folder / shard.__name__)
        weights, moments = state[str(job.index)].values()
        set_state_dict(job.model, job.optimizer, model_state_dict=weights, optim_state_dict=moments)
        job.step(2).assert_matches(expected)


@pytest.mark.extra
def test_checkpoints_resume_on_other_meshes_and_go_to_and_from_fsdp2(ranks, tmp_path):
    ranks.run(check_checkpoints, tmp_path, transport="shm", seconds=180)
