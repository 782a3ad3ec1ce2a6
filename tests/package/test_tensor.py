"""A sharded tensor acts like a tensor."""

import copy
import io
import pickle
import tempfile

import numpy as np
import pytest
import torch
import torch.distributed as dist
from cases.common import PROBE_IDS, Net, adam, train
from cases.hf import TOKENS
from parity import Env
from ranks import on_ranks
from torch import nn
from torch.testing import assert_close
from transformers import GPT2Config, GPT2LMHeadModel

import lazyshard


def twins():
    plain = Net()
    return lazyshard.shard(copy.deepcopy(plain)), plain


@on_ranks(3)
def test_types_and_identity():
    model = Net()
    before = list(model.parameters())
    lazyshard.shard(model)
    assert all(a is b for a, b in zip(before, model.parameters(), strict=True))
    assert all(
        isinstance(p, lazyshard.ShardedTensor) and isinstance(p, nn.Parameter) for p in before
    )
    assert all(type(t) is lazyshard.ShardedTensor for t in model.state_dict().values())
    weight = model.head.weight
    assert lazyshard.is_sharded(weight.t()[1]) and not lazyshard.is_sharded(weight + 1)
    assert lazyshard.is_sharded(nn.Parameter(weight)) and not lazyshard.is_sharded("text")
    assert type(lazyshard.full_tensor(weight)) is torch.Tensor


@on_ranks(3)
def test_local_shards_are_the_chunks_of_rank_0s_tensor():
    rank = dist.get_rank()
    for shape in (), (1,), (2, 2), (5, 7), (0, 3):
        value = torch.arange(float(torch.Size(shape).numel())).view(shape)
        sharded = lazyshard.shard_tensor(value + 100 * rank)
        chunks = [*value.flatten().chunk(3), torch.empty(0), torch.empty(0)]
        assert isinstance(sharded, lazyshard.ShardedTensor) and sharded.shape == shape
        assert_close(lazyshard.local_shard(sharded), chunks[rank])
        assert_close(lazyshard.full_tensor(sharded), value)


@on_ranks(2)
def test_edits_to_a_local_shard_show_after_a_barrier():
    model, _ = twins()
    bias = model.head.bias
    bias.sum()  # Gathered, and so cached.
    dist.barrier()
    lazyshard.local_shard(bias).fill_(dist.get_rank())
    dist.barrier()
    assert (bias * 1).tolist() == [0, 0, 1, 1]


@on_ranks(2)
def test_a_lone_tensor_has_its_gradient_averaged():
    weight = lazyshard.shard_tensor(torch.ones(5)).requires_grad_()
    (weight * (dist.get_rank() + 1)).sum().backward()
    assert lazyshard.is_sharded(weight.grad) and weight.grad.tolist() == [1.5] * 5


@on_ranks(3)
def test_one_rank_prints_and_converts():
    model, plain = twins()
    if dist.get_rank() != 1:
        return
    views = [
        lambda w: w,
        lambda w: w.detach(),
        lambda w: w.data[1:3].t(),
        lambda w: w[0],
        lambda w: w[1, 2],
    ]
    for view in views:
        got, want = view(model.head.weight), view(plain.head.weight)
        assert (repr(got), str(got), f"{got}", got.tolist()) == (
            repr(want),
            str(want),
            f"{want}",
            want.tolist(),
        )
        np.testing.assert_array_equal(got.detach().numpy(), want.detach().numpy())
        np.testing.assert_array_equal(np.asarray(got.detach()), want.detach().numpy())
        assert_close(got.new_tensor([1, 2]), want.new_tensor([1, 2]))
        assert got.new(2, 3).shape == (2, 3) and got.type() == want.type()
    got, want = model.head.bias.detach()[2], plain.head.bias.detach()[2]
    assert (got.item(), float(got), bool(got), f"{got:.3f}") == (
        want.item(),
        float(want),
        True,
        f"{want:.3f}",
    )
    assert repr(model.state_dict()) == repr(plain.state_dict())
    with pytest.raises(RuntimeError, match="requires grad"):
        model.head.weight.numpy()
    with pytest.raises(ValueError, match="read-only"):
        model.head.weight.detach().numpy()[0] = 1


class Tagged(nn.Parameter):
    pass


@on_ranks(2)
def test_copies_and_pickles_hold_plain_tensors():
    model = Net()
    model.head.bias = Tagged(model.head.bias.data)
    model.head.weight.note = "kept"
    optimizer = adam(lazyshard.shard(model))
    train(Env(True, ""), model, optimizer)
    assert isinstance(model.head.bias, Tagged)
    assert type(copy.deepcopy(model).head.bias) is Tagged
    for duplicate in copy.deepcopy, lambda thing: pickle.loads(pickle.dumps(thing)):
        assert type(duplicate(model).head.weight) is nn.Parameter
        for state in model.state_dict(), optimizer.state_dict()["state"][0]:
            copied = duplicate(state)
            assert all(
                type(t) is torch.Tensor and not lazyshard.is_sharded(t) for t in copied.values()
            )
            assert_close(copied, {name: t.clone() for name, t in state.items()})
    assert pickle.loads(pickle.dumps(model)).head.weight.note == "kept"
    file = io.BytesIO()
    torch.save([model, model.state_dict()], file)
    assert b"lazyshard" not in file.getvalue()


@on_ranks(2)
def test_save_pretrained_on_one_rank_keeps_ties():
    model = lazyshard.shard(
        GPT2LMHeadModel(GPT2Config(**TOKENS, n_embd=16, n_layer=2, n_head=2)).eval()
    )
    if dist.get_rank() == 0:
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            loaded = GPT2LMHeadModel.from_pretrained(folder)
            assert loaded.lm_head.weight is loaded.transformer.wte.weight
            assert_close(loaded(PROBE_IDS).logits, model(PROBE_IDS).logits)


@on_ranks(2)
def test_raw_access_raises_with_the_fix():
    model, plain = twins()
    weight = model.head.weight.detach()
    weight.sum()
    attempts = [
        weight.data_ptr,
        lambda: weight.untyped_storage().data_ptr(),
        lambda: weight.untyped_storage().tolist(),
        lambda: weight.untyped_storage().clone(),
        lambda: torch.from_dlpack(weight),
        weight.share_memory_,
        lambda: weight.apply_(abs),
    ]
    for attempt in attempts:
        with pytest.raises(RuntimeError, match=r"'head.weight' is sharded.*lazyshard\.gathered"):
            attempt()
    with lazyshard.gathered(model):
        address = weight.data_ptr()
        assert_close(torch.from_dlpack(weight), plain.head.weight.data)
        weight.mul_(2)
        assert weight.data_ptr() == address
        assert_close(torch.from_dlpack(weight), 2 * plain.head.weight.data)
    with pytest.raises(RuntimeError, match="is sharded"):
        weight.data_ptr()
    with pytest.raises(RuntimeError, match="cannot grow 'head.weight'"):
        weight.resize_(100)
    with pytest.raises(RuntimeError, match="would reshape 'head.weight'"):
        torch.cat([torch.ones(3)], out=weight)


@on_ranks(2)
def test_set_shares_the_storage_both_ways():
    model, plain = twins()
    alias = torch.empty(0).set_(model.head.weight.detach())
    model.head.weight.data.mul_(3)
    assert_close(alias + 0, 3 * plain.head.weight.data)
    assert_close(alias.set_(torch.ones(2)) + 0, torch.ones(2))
    assert not lazyshard.is_sharded(alias)


@on_ranks(2)
def test_a_write_before_backward_is_caught_by_autograd():
    model, _ = twins()
    for write in lambda w: w.mul_(2), lambda w: torch._foreach_mul_([w], 2), lambda w: w[0].zero_():
        loss = model(torch.ones(8)).sum()
        with torch.no_grad():
            write(model.head.weight)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@on_ranks(3)
def test_unshard_leaves_an_ordinary_model():
    model, _ = twins()
    optimizer, env = adam(model), Env(True, "")
    train(env, model, optimizer)
    model(torch.ones(8)).sum().backward()
    twin, twins_optimizer = copy.deepcopy((model, optimizer))
    for p, q in zip(twin.parameters(), model.parameters()):
        p.grad = q.grad.clone()
    assert lazyshard.unshard(model) is model
    assert all(
        type(p) is nn.Parameter and p.data_ptr() and p.grad.data_ptr() for p in model.parameters()
    )
    assert train(env, model, optimizer) == train(env, twin, twins_optimizer)


def test_pickles_of_public_functions_load_from_any_release():
    released = {
        "_backward": ["no_sync"],
        "_checkpoint": ["load", "save"],
        "_early_steps": ["step_in_backward"],
        "_inputs": ["to_device"],
        "_model": ["shard", "unshard"],
        "_native": ["cmake_prefix_path", "library_path"],
        "_scopes": ["collective", "gathered"],
        "_single_tensors": ["shard_tensor"],
        "_stats": ["stats"],
        "_summary": ["summary"],
        "_summon": ["summon_full_params"],
        "_tensor": ["full_tensor", "is_sharded", "local_shard"],
    }
    for module, names in released.items():
        for name in names:
            function = getattr(lazyshard, name)
            assert pickle.loads(f"clazyshard.{module}\n{name}\n.".encode()) is function
            assert pickle.dumps(function, 0).startswith(b"clazyshard\n")
