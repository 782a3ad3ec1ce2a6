"""An exception that every rank catches leaves nothing behind, and training goes on."""

import contextlib
import resource
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from cases.common import PROBE, Net, sgd, train
from everywhere import under
from parity import Env
from ranks import Ranks, on_ranks
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from twins import Twins, weights

import lazyshard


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


class FailAt(TorchDispatchMode):
    def __init__(self, countdown):
        super().__init__()
        self.countdown = countdown

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.countdown -= 1
        if self.countdown == 0:
            raise torch.OutOfMemoryError("out of memory")
        return op(*args, **(kwargs or {}))


@under(
    (3, "cpu", "c10d", ""),
    (3, "cpu", "shm", "bfloat16"),
    (4, "sim", "c10d", "hybrid+offload"),
    (3, "sim", "peer", ""),
)
def test_after_an_exception_at_any_op_the_next_step_is_right(features):
    twins = Twins(features)
    model, env = twins.sharded, twins.env
    optimizer, start = torch.optim.SGD(model.parameters(), lr=0.1), twins.plain.state_dict()
    start = {name: tensor.clone() for name, tensor in start.items()}
    with twins.averaging():
        train(env, twins.plain, torch.optim.SGD(twins.plain.parameters(), lr=0.1), [0])
    with FailAt(-1) as counter:
        train(env, model, optimizer, [0])
    for countdown in range(2, -counter.countdown - 8, 5):
        with pytest.raises(torch.OutOfMemoryError), FailAt(countdown):
            train(env, model, optimizer, [0])
        assert not lazyshard.is_sharded(model.head.weight * 2)
        for p in model.parameters():
            with pytest.raises(RuntimeError, match="is sharded"):
                p.data_ptr()
        assert lazyshard.stats(model).gathered_bytes <= lazyshard.stats(model).window_bytes
        optimizer.zero_grad()
        model.load_state_dict(start)
        train(env, model, optimizer, [0])
        assert_close(weights(model), weights(twins.plain))


@contextlib.contextmanager
def little_memory():
    limits = resource.getrlimit(resource.RLIMIT_AS)
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + (24 << 20), limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def run_out_of_memory():
    model = nn.Embedding(5000, 5000)
    row = model.weight[7].detach().clone()
    optimizer, ids = sgd(lazyshard.shard(model)), torch.tensor(7)

    def fails(action):
        with pytest.raises(RuntimeError, match="allocate"), little_memory():
            action()

    fails(lambda: model(ids) + model.weight.clone())
    fails(model(ids).sum().backward)
    model(ids).sum().backward()
    fails(optimizer.step)
    optimizer.step()
    assert_close(model(ids), row - 0.1)


@pytest.mark.parametrize("transport", ["c10d", "shm"])
def test_a_real_lack_of_memory_can_be_survived(transport):
    with Ranks(2) as ranks:  # New ones, whose heaps have no large block to spare.
        ranks.run(run_out_of_memory, transport=transport)
