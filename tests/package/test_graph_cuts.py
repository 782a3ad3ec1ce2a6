"""A graph that is cut at units computes what the eager model does."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from cases.common import seeded
from torch import nn
from torch._dynamo.backends.debugging import aot_eager
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from twins import Twins, gradients

WIDTH = 512


class Model(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.norm, self.run = nn.BatchNorm1d(WIDTH), forward

    def forward(self, x):
        return self.run(self, x, *self.layers)


def teacher(model, x, a, b, c, d):
    student = b(a(x))
    with torch.no_grad():
        target = d(c(x))
    return (student - target) * model.norm.weight


def shared_statistics(model, x, a, b, c, d):
    return model.norm(b(a(x))) * model.norm(d(c(x + 1)) * 3)


def checkpoints_and_a_tie(model, x, *layers):
    for layer in *layers, layers[0]:
        x = checkpoint(layer, x, use_reentrant=False).tanh()
    return x


def autocast(model, x, a, b, c, d):
    with torch.autocast("cpu", torch.bfloat16):
        x = c(b(a(x)))
    return d(x.float())


def sizes(model, x, a, b, c, d):
    shape, scale = x.shape, x.size(0) ** 0.5
    return d(c(b(a(x))) * scale).view(shape)


def inference_mode(model, x, a, b, c, d):
    with torch.inference_mode():
        x = c(b(a(x)))
    return d(x.clone())


def vmap(model, x, a, b, c, d):
    return d(torch.vmap(lambda row: c(b(a(row))))(x))


def check(forward, is_cut, is_dynamic):
    twins, pieces = Twins(model=Model(forward)), []

    def without_kernels(graph, inputs, **_):
        pieces.append(graph)
        return aot_eager(graph, inputs)

    torch.compiler.reset()
    compiled = torch.compile(twins.sharded, fullgraph=True, dynamic=is_dynamic)
    x = torch.randn(3, WIDTH, generator=seeded(dist.get_rank()))
    results = []
    with mock.patch("torch._inductor.compile_fx.compile_fx", without_kernels):
        for call, model in (compiled, twins.sharded), (twins.plain, twins.plain):
            with twins.averaging() if model is twins.plain else contextlib.nullcontext():
                (out := call(x)).square().mean().backward()
            results.append((out, gradients(model), list(model.buffers())))
    torch.compiler.reset()
    assert_close(*results, rtol=1e-4, atol=1e-5)
    assert len(pieces) > 2 or not is_cut


@pytest.mark.parametrize(
    ("forward", "is_cut"),
    [(f, True) for f in (teacher, shared_statistics, checkpoints_and_a_tie, autocast)]
    + [(f, False) for f in (sizes, inference_mode, vmap)],
)
def test_it_gives_the_eager_numbers(world, forward, is_cut):
    world(2).run(check, forward, is_cut, forward is sizes, transport="shm")
