"""Tools that take raw pointers."""

import ctypes
import functools
import importlib.util
import sys

import pytest
import torch
from cases.common import OUT, Net, batch, mse, placed, probe, train
from launch import ROOT, run
from parity import assert_parity
from ranks import on_ranks
from torch import nn
from torch._dynamo.utils import counters

import lazyshard

EXTENSION = ROOT / "build/tests/raw_kernel.so"


def inductor_case(env):
    """Block by block, then as a whole, with a compiled optimizer; then a compiled write."""
    compile = torch.compile if env.sharded else lambda function, **_: function
    breaks = sum(counters["graph_break"].values())
    model = env.wrap(Net(depth=8))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9, foreach=True)
    blocks = nn.Sequential(*(compile(block, fullgraph=True) for block in model.blocks))
    losses = train(env, nn.Sequential(model.stem, blocks, model.head), optimizer)
    if env.sharded:
        stats = lazyshard.stats(model)
        assert stats.peak_gathered_bytes < sum(p.nbytes for p in model.parameters()) / 2

    model = env.wrap(nn.Linear(8, OUT))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, eps=1e-3)
    whole, step = compile(model, fullgraph=True), compile(optimizer.step)
    for index in range(4):
        mse(whole, batch(env, index)).backward()
        before = lazyshard.stats(model).gathers, counters["stats"]["unique_graphs"]
        step()
        if env.sharded:  # The first step makes the state, and the second is compiled.
            assert (
                lazyshard.stats(model).gathers,
                counters["stats"]["unique_graphs"] - (index == 1),
            ) == before
            assert lazyshard.is_sharded(optimizer.state[model.weight]["exp_avg"])
        optimizer.zero_grad()
    assert not env.sharded or sum(counters["graph_break"].values()) - breaks == 1  # The step's own.
    compile(lambda weight: weight.mul_(0.5))(model.weight.data)
    torch.compiler.reset()
    return {"losses": losses, "probe": probe(model) if env.rank == 0 else 0}


@pytest.mark.extra
def test_inductor_runs_forward_backward_optimizers_and_writes(world):
    assert_parity(world(2), inductor_case, seconds=400)


def compiled_whole_case(env):
    layers = [nn.Sequential(nn.Linear(512, 512), nn.Tanh()) for _ in range(6)]
    model = env.wrap(nn.Sequential(*layers))
    layers[2].requires_grad_(False)
    forward = torch.compile(model, fullgraph=True) if env.sharded else model
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for size in 2, 2, 3, 4:  # The third makes the shapes dynamic.
        losses.append(forward(placed(torch.full((size, 512), env.rank + 1.0))).square().mean())
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    stats = lazyshard.stats(model)
    assert stats.peak_gathered_bytes <= stats.window_bytes < 3 * layers[0][0].weight.nbytes
    torch.compiler.reset()
    return {"losses": torch.stack(losses), "bias": layers[0][0].bias + 0}


@pytest.mark.extra
def test_a_model_that_is_compiled_whole_stays_in_the_window(world):
    assert_parity(world(2), compiled_whole_case, seconds=400)


@functools.cache
def extension():
    spec = importlib.util.spec_from_file_location("raw_kernel", EXTENSION)
    return importlib.util.module_from_spec(spec)


def through_tensors(x, weight):
    with lazyshard.gathered(weight):
        extension().scale(x, weight, out := torch.empty_like(x))
    return out


def through_addresses(x, weight):
    out = torch.empty_like(x)
    addresses = [ctypes.c_void_p(tensor.data_ptr()) for tensor in (x, weight, out)]
    ctypes.CDLL(EXTENSION).scale_at(*addresses, ctypes.c_int64(len(x)))
    return out


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, kernel):
        ctx.save_for_backward(x, weight)
        ctx.kernel = kernel
        return kernel(x, weight)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return ctx.kernel(grad.contiguous(), weight), grad * x, None


def raw_kernels_case(env):
    model = env.wrap(nn.ParameterList(torch.rand(50) + 0.5 for _ in range(6)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(4):
        requests = lazyshard.stats(model).requests
        h = torch.full((50,), env.rank + 1.0)
        for weight, kernel in zip(model, [through_tensors, through_addresses] * 3):
            h = Scale.apply(h, weight, kernel)
        h.square().mean().backward()
        stats = lazyshard.stats(model)
        assert stats.gathered_bytes <= stats.window_bytes and (
            step < 2 or stats.requests == requests
        )
        optimizer.step()
        optimizer.zero_grad()
    return {"weights": torch.stack(list(model))}


@pytest.mark.parametrize("transport", ["c10d", "shm"])
def test_kernels_that_take_raw_pointers_run_in_forward_and_backward(world, transport):
    assert_parity(world(3), raw_kernels_case, transport)


@on_ranks(2, ["c10d"])
def test_pointers_are_refused_where_nothing_says_how_long_they_last():
    weight, x = lazyshard.shard(nn.LayerNorm(3)).weight, torch.ones(3)
    for attempt in lambda: extension().scale(x, weight, x), lambda: through_addresses(x, weight):
        with pytest.raises(RuntimeError, match=r"'weight' is sharded.*lazyshard\.gathered"):
            attempt()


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
