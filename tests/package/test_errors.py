"""Bad input and broken rules give an error on every rank that names the cause and the fix."""

import datetime
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from cases.common import PROBE, Net, adam, train
from parity import Env
from ranks import Ranks, on_ranks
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
        ({"transport": "tcp"}, "'auto', 'c10d' or 'shm', not 'tcp'"),
    ]:
        assert_refused(Net(), message, **(options if odd else {}))
    model = Net()
    model.head.bias = nn.Parameter(model.stem.bias.data[2:6])
    assert_refused(model, "'stem.bias' and 'head.bias' share part of their memory")
    assert len(train(Env(True, ""), lazyshard.shard(Net()))) == 3


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"transport": "tcp"}, ValueError, "'auto', 'c10d' or 'shm', not 'tcp'"),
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


@on_ranks(2)
def test_create_graph_into_a_sharded_gradient_raises_and_training_goes_on():
    model = lazyshard.shard(Net())
    with pytest.raises(RuntimeError, match=r"create_graph=True.*reached 'head.*autograd\.grad"):
        model(PROBE).square().sum().backward(create_graph=True)
    assert all(p.grad is None for p in model.parameters())
    assert len(train(Env(True, ""), model)) == 3


@on_ranks(2)
def test_an_error_in_one_ranks_backward_reaches_the_other():
    model = lazyshard.shard(Net())
    h = model.encode(PROBE)
    h.register_hook(lambda grad: grad * (1 / (1 - dist.get_rank())))
    with pytest.raises(
        (dist.DistError, ZeroDivisionError), match="error on rank 1|division by zero"
    ):
        model.head(h).sum().backward()
    assert len(train(Env(True, ""), model)) == 3


@on_ranks(2)
def test_an_error_in_a_step_or_its_closure_leaves_no_scope():
    class Failing(torch.optim.SGD):
        def step(self, closure=None):
            super().step(closure)
            raise KeyError

    model = lazyshard.shard(Net())
    for closure, error in (None, KeyError), (lambda: 1 / 0, ZeroDivisionError):
        with pytest.raises(error):
            Failing(model.parameters()).step(closure)
        assert not lazyshard.is_sharded(model.head.weight * 2)
    assert len(train(Env(True, ""), model)) == 3


def misbehave(fault):
    model = lazyshard.shard(
        Net(), timeout=datetime.timedelta(seconds=2 if fault == "stalls" else 60)
    )
    optimizer, odd = adam(model), dist.get_rank() == 1
    train(Env(True, ""), model, optimizer)
    try:
        if odd and fault == "writes alone":
            model.head.bias.data.zero_()
        if fault == "writes differently":
            model.head.bias.data.zero_() if odd else model.stem.bias.data.mul_(2)
        if odd and fault == "is killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if odd and fault == "stalls":
            time.sleep(4)
        if fault == "keeps gradients":
            model(PROBE).sum().backward()
        if odd and fault == "keeps gradients":
            model.zero_grad()
        loss = model(PROBE).sum()
        if not (odd and fault == "skips backward"):
            loss.backward()
        optimizer.step()
    except dist.DistError as error:
        return str(error)
    return "no error"


@pytest.mark.parametrize("transport", ["c10d", "shm"])
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("skips backward", ["rank 0 is at backward() while rank 1 is at optimizer.step()"]),
        ("writes alone", ["different writes to 'head.bias'", "same writes"]),
        ("writes differently", [".bias'", "same writes"]),
        ("keeps gradients", ["gradient cleared on rank 1", "zero_grad"]),
        ("is killed", ["rank 1 exited or was killed"]),
        ("stalls", ["timed out", "rank 1 is in the program's own code", "rank 2 is waiting"]),
    ],
)
def test_a_broken_rule_is_named_on_every_rank(fault, words, transport):
    with Ranks(3) as ranks:
        survivors = [0, 2] if fault == "is killed" else [0, 1, 2]
        for message in ranks.run(misbehave, fault, transport=transport, survivors=survivors):
            assert message.startswith("lazyshard: ") and all(word in message for word in words), (
                message
            )
