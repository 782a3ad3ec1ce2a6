import itertools

import pytest
import torch
import torch.distributed as dist
from cases.common import Net, batch, mse, probe, train
from everywhere import under
from ranks import on_ranks
from torch import nn
from torch.testing import assert_close
from twins import Twins, gradients, weights

import lazyshard

FLAGS = "recurse", "writeback", "rank0_only", "offload_to_cpu", "with_grads"


def tied_with_an_idle_parameter():
    model = Net()
    model.blocks[1].up.weight = model.blocks[0].up.weight
    model.blocks[1].down.weight = nn.Parameter(model.blocks[0].up.weight.data.t())
    model.idle = nn.Parameter(torch.ones(3))
    return model


def edit(model, recurse, with_grads):
    for p in model.parameters(recurse):
        p.data.mul_(0.9)
        if with_grads and p.grad is not None:
            p.grad.add_(0.01)


@under()
def test_every_combination_after_backward(features):
    twins = Twins(features, tied_with_an_idle_parameter())
    model, plain = twins.sharded, twins.plain
    plain.blocks[1].down.weight.data = plain.blocks[0].up.weight.data.t()
    mse(model, batch(twins.env, 0)).backward()
    with twins.averaging():
        mse(plain, batch(twins.env, 0)).backward()
    names = [name for name, _ in model.named_parameters()]
    for choice in itertools.product([True, False], repeat=len(FLAGS)):
        options = dict(zip(FLAGS, choice))
        recurse, writeback, rank0_only, offload_to_cpu, with_grads = choice
        with lazyshard.summon_full_params(model, **options):
            assert [name for name, _ in model.named_parameters()] == names
            is_whole = dist.get_rank() == 0 or not rank0_only
            assert lazyshard.is_sharded(model.head.bias) == (not (is_whole and recurse))
            assert model.idle.grad is None and lazyshard.is_sharded(model.idle) != is_whole
            for p, q in (
                zip(model.parameters(recurse), plain.parameters(recurse)) if is_whole else ()
            ):
                for got, want in [
                    (p, q),
                    *([(p.grad, q.grad)] * (with_grads and q.grad is not None)),
                ]:
                    assert got.data_ptr() and got.is_cpu == (offload_to_cpu or want.is_cpu)
                    assert_close(got.detach().cpu(), want.detach().cpu())
            if is_whole:
                edit(model, recurse, with_grads)
        if writeback:
            edit(plain, recurse, with_grads)
        assert all(isinstance(p, lazyshard.ShardedTensor) for p in model.parameters())
        assert all(lazyshard.is_sharded(t) for t in (model.head.bias, model.head.bias.grad))
        assert_close(
            (weights(model), gradients(model)), (weights(plain), gradients(plain)), msg=str(options)
        )


@under()
def test_between_forward_and_backward(features):
    twins = Twins(features)
    for offload_to_cpu, writeback in itertools.product([True, False], repeat=2):
        loss = mse(twins.sharded, batch(twins.env, 0))
        with lazyshard.summon_full_params(
            twins.sharded, offload_to_cpu=offload_to_cpu, writeback=writeback
        ):
            if not writeback:
                nn.init.zeros_(twins.sharded.head.weight)
        loss.backward()
        with twins.averaging():
            mse(twins.plain, batch(twins.env, 0)).backward()
        assert_close(gradients(twins.sharded), gradients(twins.plain))


@under()
def test_an_exception_leaves_the_model_sharded_and_usable(features):
    twins = Twins(features)
    for rank0_only in True, False:
        with (
            pytest.raises(KeyError),
            lazyshard.summon_full_params(twins.sharded, rank0_only=rank0_only),
        ):
            if not lazyshard.is_sharded(twins.sharded.head.weight):
                twins.sharded.head.weight.data.zero_()
            raise KeyError
        with (
            pytest.raises(RuntimeError, match="inside summon_full_params"),
            lazyshard.summon_full_params(twins.sharded, rank0_only=rank0_only),
        ):
            mse(twins.sharded, batch(twins.env, 0)).backward()
    assert all(map(lazyshard.is_sharded, twins.sharded.parameters()))
    with twins.averaging():
        expected = train(twins.env, twins.plain)
    assert_close(train(twins.env, twins.sharded), expected, rtol=1e-5, atol=1e-6)


@on_ranks(2)
def test_pointers_assignments_nesting_and_one_rank_alone():
    twins = Twins()
    model = twins.sharded
    mse(model, batch(twins.env, 0)).backward()
    if dist.get_rank() == 1:
        with lazyshard.summon_full_params(model):
            assert_close(probe(model), probe(twins.plain))
    with lazyshard.summon_full_params(model, with_grads=True):
        model.head.bias.detach().numpy()[:] = 7
        model.stem.bias.data = torch.arange(3.0)
        model.stem.bias.grad = None
        model.head.bias.grad = torch.ones(4)
        with lazyshard.summon_full_params(model.head, writeback=False):
            model.head.bias.data.zero_()
    assert (model.head.bias.tolist(), model.head.bias.grad.tolist()) == ([7] * 4, [1] * 4)
    assert (model.stem.bias.tolist(), model.stem.bias.grad) == ([0, 1, 2], None)
    assert all(map(lazyshard.is_sharded, [model.stem.bias, model.head.bias, model.head.bias.grad]))
