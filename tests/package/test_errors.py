"""Bad input and broken rules give an error on every rank that names the cause and the fix."""

import datetime

import pytest
import torch
import torch.distributed as dist
from cases.common import Net, train
from parity import Env
from ranks import on_ranks
from torch import nn

import lazyshard


def assert_refused(model, message, **options):
    before = [(type(p), p.data_ptr()) for p in model.parameters()]
    with pytest.raises(ValueError, match=message):
        lazyshard.shard(model, **options)
    assert [(type(p), p.data_ptr()) for p in model.parameters()] == before


@on_ranks(3)
def test_different_models_are_refused_and_left_as_they_were():
    odd = dist.get_rank() == 2
    assert_refused(
        Net(outputs=5 if odd else 4),
        r"'head.weight' is \[4, 16\] on rank 0 but \[5, 16\] on rank 2",
    )
    assert_refused(
        Net(depth=2 + odd), "rank 0 has 'head.weight' where rank 2 has 'blocks.2.norm.weight'"
    )
    assert_refused(
        Net().double() if odd else Net(), "'stem.weight' is Float on rank 0 but Double on rank 2"
    )
    assert_refused(nn.Linear(2, 2, bias=odd), "rank 0 has nothing where rank 2 has 'bias'")
    assert_refused(nn.BatchNorm1d(2 + odd, affine=False), r"'running_mean' is \[2\] on rank 0")
    assert_refused(
        Net(),
        "max_gathered_bytes is None on rank 0 but 9999 on rank 2",
        max_gathered_bytes=9999 if odd else None,
    )
    assert_refused(
        Net(),
        "on rank 0, 'stem.weight' takes 576 bytes.*Raise max_gathered_bytes",
        max_gathered_bytes=100,
    )
    assert_refused(
        Net().to("meta" if odd else "cpu"), "on rank 2, 'stem.weight' is on the meta device"
    )
    for options, message in [
        ({"strategy": "no_shard"}, "strategy is 'full_shard' on rank 0 but 'no_shard' on rank 2"),
        ({"cpu_offload": True}, "cpu_offload is False on rank 0 but True on rank 2"),
        ({"mixed_precision": lazyshard.MixedPrecision(torch.half)}, "float16.* on rank 2"),
        ({"transport": "tcp"}, "'auto', 'c10d', 'shm' or 'peer', not 'tcp'"),
    ]:
        assert_refused(Net(), message, **(options if odd else {}))
    model = Net()
    model.head.bias = nn.Parameter(model.stem.bias.data[2:6])
    assert_refused(model, "'stem.bias' and 'head.bias' share part of their memory")
    assert len(train(Env(True, ""), lazyshard.shard(Net()))) == 3


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"transport": "tcp"}, ValueError, "'auto', 'c10d', 'shm' or 'peer', not 'tcp'"),
        ({"strategy": "zero3"}, ValueError, "'full_shard'.*not 'zero3'"),
        ({"group": 0}, TypeError, "a ProcessGroup .* DeviceMesh or None"),
        ({"strategy": "hybrid_shard"}, ValueError, "needs a 2-D DeviceMesh"),
        ({"device": "gpu"}, ValueError, "the device 'gpu' cannot be used"),
        ({"device": "meta"}, ValueError, "must be a real one"),
        ({"mixed_precision": torch.half}, TypeError, "a lazyshard.MixedPrecision"),
        ({"cpu_offload": "yes"}, TypeError, "True or False"),
        ({"specs": {"head.weight": 0}}, TypeError, "must be a ChunkShardingSpec"),
        ({"timeout": 30}, TypeError, "datetime.timedelta or None"),
        ({"timeout": datetime.timedelta(0)}, ValueError, "must be positive"),
        ({"max_gathered_bytes": 1e9}, TypeError, "an int or None"),
        ({"max_gathered_bytes": -1}, ValueError, "must be positive"),
        ({"ignore": ["head"]}, ValueError, "own parameters and submodules, and 'head' is not one"),
    ],
)
def test_a_wrong_argument_names_the_valid_choices(options, error, message):
    with pytest.raises(error, match=message):
        lazyshard.shard(Net(), **options)
