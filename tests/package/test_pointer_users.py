"""Tools that take raw pointers."""

import sys
import tempfile

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from cases.common import PROBE, Net, probe, train
from launch import run
from parity import assert_parity
from ranks import on_ranks
from torch.testing import assert_close

import lazyshard


def inductor_case(env):
    model = env.wrap(Net())
    if env.sharded:
        for block in model.blocks:
            block.compile()
    losses = train(env, model)
    halve = lambda weight: weight.mul_(0.5)
    (torch.compile(halve) if env.sharded else halve)(model.head.weight.data)
    results = {"losses": losses, "probe": probe(model.eval(), PROBE) if env.rank == 0 else 0}
    torch.compiler.reset()
    return results


def test_inductor_runs_forward_backward_and_writes(world):
    assert_parity(world(2), inductor_case, seconds=400)


@on_ranks(2)
def test_distributed_checkpoint_saves_and_loads_whole_tensors():
    source, target = lazyshard.shard(Net()), lazyshard.shard(Net())
    with tempfile.TemporaryDirectory() as folder:
        dist.broadcast_object_list(paths := [folder])
        for save in dcp.save, lambda *args, **kwargs: dcp.async_save(*args, **kwargs).result():
            source.head.weight.data.add_(1)
            save(source.state_dict(), checkpoint_id=paths[0])
            dcp.load(target.state_dict(), checkpoint_id=paths[0])
            assert_close(probe(target), probe(source))
            dist.barrier()


def test_tools_imported_after_sharding_are_adapted_too(tmp_path):
    script = f"""
import torch, lazyshard
state = {{"w": lazyshard.shard_tensor(torch.arange(3.0))}}
import torch.distributed.checkpoint as dcp
dcp.async_save(state, checkpoint_id={str(tmp_path)!r}, no_dist=True).result()
dcp.load(loaded := {{"w": torch.zeros(3)}}, checkpoint_id={str(tmp_path)!r}, no_dist=True)
print(loaded["w"].tolist())
"""
    assert run(sys.executable, "-c", script) == "[0.0, 1.0, 2.0]\n"
