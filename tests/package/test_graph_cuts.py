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

from lazyshard._patches import graph_pieces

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


def near_twins(model, x, a, b, c, d):
    """Pieces that differ in a constant, a stride or the grad mode."""
    x = c(b(a(x) * 2) * 2) * 3
    x = a(d(x).t().contiguous().t()) * 2
    with torch.no_grad():
        target = c(b(x) * 2) * 2
    return b(x) * 2 - target


def check(model, is_dynamic=False):
    """Returns how many pieces there were, and how many compilations."""
    twins, compiled_pieces = Twins(model=model), []

    def without_kernels(graph, inputs, **_):
        compiled_pieces.append(graph)
        return aot_eager(graph, inputs)

    torch.compiler.reset()
    compiled = torch.compile(twins.sharded, fullgraph=True, dynamic=is_dynamic)
    x = torch.randn(3, WIDTH, generator=seeded(dist.get_rank()))
    results = []
    with (
        mock.patch("torch._inductor.compile_fx.compile_fx", without_kernels),
        mock.patch.object(graph_pieces, "compile_all", wraps=graph_pieces.compile_all) as spy,
    ):
        for call, twin in (compiled, twins.sharded), (twins.plain, twins.plain):
            with twins.averaging() if twin is twins.plain else contextlib.nullcontext():
                (out := call(x)).square().mean().backward()
            results.append((out, gradients(twin), list(twin.buffers())))
    torch.compiler.reset()
    assert_close(*results, rtol=1e-4, atol=1e-5)
    return len(set(spy.call_args.args[2].values())) if spy.called else 1, len(compiled_pieces)


def check_forward(forward, is_cut):
    pieces, _ = check(Model(forward), is_dynamic=forward is sizes)
    assert (pieces > 2 or not is_cut) and torch.is_grad_enabled()


@pytest.mark.parametrize(
    ("forward", "is_cut"),
    [(f, True) for f in (teacher, shared_statistics, checkpoints_and_a_tie, autocast)]
    + [pytest.param(near_twins, True, marks=pytest.mark.core)]
    + [(f, False) for f in (sizes, inference_mode, vmap)],
)
def test_it_gives_the_eager_numbers(world, forward, is_cut):
    if forward is inference_mode and torch.__version__ < "2.12":
        pytest.skip("this torch cannot compile it for an unsharded model either")
    world(2).run(check_forward, forward, is_cut, transport="shm")


def check_blocks(block):
    linear = lambda: nn.Linear(WIDTH, WIDTH)
    model = nn.Sequential(*(block(linear(), nn.Tanh(), linear()) for _ in range(4)))
    model[2].requires_grad_(False)
    return check(model)


def test_a_trained_block_is_cut_in_two_and_like_pieces_are_compiled_once(world):
    # The kinds: the first piece, whose input needs no gradient; both halves; the frozen block.
    assert world(2).run(check_blocks, nn.Sequential, transport="shm") == [(7, 4)] * 2


class Forking(nn.Sequential):
    def forward(self, x):
        y = self[0](x)
        return y.cos() + self[2](y.sin())  # The piece before the second layer has two results.


def test_so_are_those_with_several_results(world):
    for pieces, compilations in world(2).run(check_blocks, Forking, transport="shm"):
        assert compilations < pieces


def gated_student(model, x, a, b, c, d):
    x, gate, scale = x
    student = b(a(x) * gate * scale).sin().cos()
    with torch.no_grad():
        target = c(student)
    return student, target


def check_inputs_survive():
    twins = Twins(model=Model(gated_student))
    inputs = [torch.randn(3, WIDTH, generator=seeded(seed)) for seed in range(3)]
    before = [x.clone() for x in inputs]
    torch.compiler.reset()
    compiled = torch.compile(twins.sharded, fullgraph=True, options={"fx_graph_cache": False})
    for retain_graph in False, True:
        compiled(inputs)[0].sum().backward(retain_graph=retain_graph)
    torch.compiler.reset()
    assert_close(inputs, before, rtol=0, atol=0)


@pytest.mark.extra
def test_a_piece_without_a_backward_does_not_confuse_the_others(world):
    """torch tells the pieces' backwards by their order which saved tensors they may overwrite."""
    world(2).run(check_inputs_survive, transport="shm", seconds=300)


class Halving(nn.Conv2d):
    def forward(self, x):
        return super().forward(x).chunk(2, 1)[0]  # A view, whose strides Inductor need not keep.


def check_strides():
    twins = Twins(model=nn.Sequential(*(Halving(128, 256, 3, padding=1) for _ in range(4))))
    x = torch.randn(2, 128, 4, 4, generator=seeded(0))
    torch.compiler.reset()
    with torch.no_grad():
        assert_close(torch.compile(twins.sharded, fullgraph=True)(x), twins.plain(x))
    torch.compiler.reset()


@pytest.mark.extra
def test_what_follows_a_shared_piece_is_compiled_for_its_strides(world):
    world(2).run(check_strides, transport="shm", seconds=300)
