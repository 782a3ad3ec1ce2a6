"""Other libraries' tensor subclasses work as before, or are refused by name."""

import subprocess
import sys

import pytest
import torch
from cases.common import PROBE, Net, train
from ranks import on_ranks
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from twins import Twins, weights

import lazyshard


def doubled(tensor):
    return TwoTensor(tensor, tensor.clone())


class WrappedMomentum(torch.optim.Optimizer):
    """It keeps its state in a wrapper, as torchao's 8-bit AdamW does."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            momentum = self.state[p].setdefault("momentum", doubled(torch.zeros(p.shape)))
            p.sub_(momentum.mul_(0.9).add_(p.grad).a, alpha=0.1)


@on_ranks(2)
def test_as_optimizer_state():
    twins = Twins()
    train(twins.env, twins.sharded, WrappedMomentum(twins.sharded.parameters()))
    with twins.averaging():
        train(twins.env, twins.plain, WrappedMomentum(twins.plain.parameters()))
    assert_close(weights(twins.sharded), weights(twins.plain))


@on_ranks(2, ["c10d"])
def test_as_an_operand_or_a_gradient():
    model = lazyshard.shard(Net())
    bias, ones = model.head.bias, doubled(torch.ones(4))
    assert_close((ones + bias).b, bias + 1)
    for refused in (
        lambda: setattr(bias, "data", ones),
        lambda: lazyshard.shard_tensor(ones),
        lambda: bias.backward(ones),
    ):
        with pytest.raises((RuntimeError, ValueError), match="lazyshard: .*(subclass|ordinary)"):
            refused()
    bias.grad = ones
    with pytest.raises(RuntimeError, match="the .grad of 'head.bias' is a tensor subclass"):
        model(PROBE).sum().backward()


def test_tables_of_tensor_methods_work_whenever_they_were_made():
    script = """
import torch, lazyshard
calls = {"__deepcopy__": [{}], "__reduce_ex__": [2], "__repr__": [], "data_ptr": [], "new": [1],
         "new_tensor": [[1]], "numpy": [], "tolist": []}
make_table = lambda: {getattr(torch.Tensor, name): name for name in calls}
before = make_table()
lazyshard.shard(torch.nn.Linear(1, 1))
after = make_table()
class Foreign(torch.Tensor):
    __torch_function__ = classmethod(lambda cls, func, *_, **__: (before[func], after[func]))
tensor = torch.ones(2).as_subclass(Foreign)
assert all(getattr(tensor, name)(*args) == (name, name) for name, args in calls.items())
assert torch.Tensor.tolist(torch.ones(1)) == [1]
"""
    subprocess.run([sys.executable, "-c", script], check=True)
