"""A sharded model looks like the unsharded one to PyTorch's modes, tracers and transforms."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import lazyshard
from lazyshard.check._gpt import GPT, loss_of

WORLD, VOCAB, CONTEXT = 2, 101, 8
PHASES = "forward", "backward", "clipping", "optimizer"


class OpLog(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append(
            (str(op), [x.shape for x in tree_leaves(args) if isinstance(x, torch.Tensor)])
        )
        return op(*args, **(kwargs or {}))


def batch(seed=0):
    return torch.randint(
        VOCAB, (2, 2, CONTEXT), generator=torch.Generator().manual_seed(seed)
    ).unbind()


def assert_close(actual, expected):
    assert not any(isinstance(leaf, FakeTensor) for leaf in tree_leaves(actual))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def watch(model, make_mode, phase):
    """Trains for three steps, the last accumulating, with a new mode around each `phase`."""
    optimizer, modes = torch.optim.AdamW(model.parameters()), []

    def run(name, function, *args):
        if name != phase:
            return function(*args)
        modes.append(make_mode())
        with modes[-1]:
            return function(*args)

    for step in range(3):
        loss = run("forward", lambda ids, targets: loss_of(model(ids), targets), *batch(step))
        run("backward", loss.backward)
        run("clipping", torch.nn.utils.clip_grad_norm_, model.parameters(), 1.0)
        run("optimizer", optimizer.step)
        optimizer.zero_grad(set_to_none=step == 0)
    return modes


def op_log(sharded, plain, phase):
    got, want = ([mode.ops for mode in watch(model, OpLog, phase)] for model in (sharded, plain))
    assert all(want) and got == want


def flops(sharded, plain):
    counter = partial(FlopCounterMode, display=False)
    got, want = (
        [watch(model, counter, phase)[-1].get_total_flops() for phase in PHASES]
        for model in (sharded, plain)
    )
    assert want[0] > 0 and got == want


def forward(model, ids, targets):
    with torch.no_grad():
        return model(ids)


def forward_backward(model, ids, targets):
    return torch.autograd.grad(loss_of(model(ids), targets), list(model.parameters()))


def traced(sharded, plain, function):
    def trace(model):
        return make_fx(lambda ids, targets: function(model, ids, targets))(*batch())

    graphs = trace(sharded), trace(plain)
    got, want = (
        [(n.target, str((n.args, n.kwargs))) for n in g.graph.nodes if n.op == "call_function"]
        for g in graphs
    )
    assert got == want
    expected = function(plain, *batch(1))
    with torch.no_grad():
        assert_close(graphs[0](*batch(1)), expected)


def assert_trains_alike(sharded, plain, run):
    """Gradients are right if SGD on per-rank batches gives the model of their mean gradient."""
    rank = dist.get_rank()
    for model, call, seeds in (sharded, run, [rank]), (plain, plain, range(WORLD)):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(2):
            (
                sum(loss_of(call(ids), targets) for ids, targets in map(batch, seeds)) / len(seeds)
            ).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_close(forward(sharded, *batch(rank)), forward(plain, *batch(rank)))


def selective_checkpoint(sharded, plain):
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    sharded.call_block = partial(checkpoint, use_reentrant=False, context_fn=contexts)
    assert_trains_alike(sharded, plain, sharded)


def compiled(sharded, plain, fullgraph):
    torch.compiler.reset()
    assert_trains_alike(
        sharded, plain, torch.compile(sharded, backend="aot_eager", fullgraph=fullgraph)
    )
    torch.compiler.reset()


def fake_forward_then_training(sharded, plain):
    ids, _ = batch()
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert sharded(ids).shape == (2, CONTEXT, VOCAB)
    assert lazyshard.stats(sharded).gathers == 0
    assert_trains_alike(sharded, plain, sharded)


def exported(sharded, plain):
    program = torch.export.export(sharded, (batch()[0],))
    assert_close(program.module()(batch(1)[0]), plain(batch(1)[0]))


def functional_call(sharded, plain):
    weights = {name: parameter.detach() * 0.5 for name, parameter in plain.named_parameters()}
    assert_close(
        *(torch.func.functional_call(model, weights, batch()[0]) for model in (sharded, plain))
    )


def func_grad(sharded, plain):
    ids, targets = batch()

    def gradients(model):
        loss = lambda weights: loss_of(torch.func.functional_call(model, weights, ids), targets)
        return torch.func.grad(loss)(dict(model.named_parameters()))

    assert_close(gradients(sharded), gradients(plain))


CHECKS = {
    **{f"op log of {phase}": partial(op_log, phase=phase) for phase in PHASES},
    "flops": flops,
    "make_fx forward": partial(traced, function=forward),
    "make_fx forward and backward": partial(traced, function=forward_backward),
    "selective checkpointing": selective_checkpoint,
    "compile a full graph": partial(compiled, fullgraph=True),
    "compile with graph breaks allowed": partial(compiled, fullgraph=False),
    "fake forward, then training": fake_forward_then_training,
    "export": exported,
    "functional_call": functional_call,
    "func.grad": func_grad,
}


def run_check(name):
    def build():
        torch.manual_seed(0)
        return GPT(layers=2, width=32, vocab=VOCAB, context=CONTEXT)

    CHECKS[name](lazyshard.shard(build()), build())


@pytest.mark.parametrize("transport", ["c10d", "shm"])
@pytest.mark.parametrize("name", CHECKS)
def test_modes_see_the_unsharded_model(world, name, transport):
    world(WORLD).run(run_check, name, transport=transport)
