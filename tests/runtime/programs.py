"""Random programs that obey the contract, each run sharded and plain.

Writes, backwards, steps and barriers come from a seed that the ranks share. Between them each rank
draws its own reads, forwards, frees and delays, and its own graph for each backward.
"""

import copy
import random
import time
from unittest import mock

import torch
import torch.distributed as dist
from parity import averaging_by_hand
from ranks import rank_device
from torch import nn

import lazyshard
from lazyshard._patches import graph_cuts

WIDTH = 7


class Program:
    def __init__(self, seed, model, sharded, group=None):
        self.together, self.alone = random.Random(seed), random.Random(f"{seed} {dist.get_rank()}")
        self.model, self.sharded, self.group = model, sharded, group
        self.optimizer = torch.optim.SGD(
            model.parameters(), lr=0.05, momentum=0.5, foreach=seed % 2 == 0
        )
        self.muon = torch.optim.Muon([layer.weight for layer in model], lr=0.02)
        self.orderly = self.together.random() < 0.5  # Most forwards then follow the plan.
        self.kept, self.seen = [], []

    def parameter(self, rng):
        return rng.choice(list(self.model.parameters()))

    def loss(self):
        layers = list(self.model)
        if not self.orderly or self.alone.random() < 0.15:
            layers = self.alone.choices(layers, k=self.alone.randrange(len(layers) + 2))
        h = torch.full((2, WIDTH), self.alone.random(), requires_grad=True).to(rank_device())
        return self.forward(layers, h).square().mean()

    def forward(self, layers, h):
        for layer in layers:
            h = torch.tanh(layer(h))
            self.dawdle(0.03)
        return h

    def dawdle(self, chance):
        pause = self.alone.choice(
            [0.0005, 0.002, 0.002, 0.04]
        )  # The longest is reported as a stall.
        if self.alone.random() < chance and self.sharded:
            time.sleep(pause)

    # What one rank does alone.

    def read(self):
        p = self.parameter(self.alone)
        state = self.optimizer.state.get(p, {}).get("momentum_buffer")
        tensor = self.alone.choice(
            [t for t in (p, p.grad, state, *self.kept) if t is not None]
        ).detach()
        self.seen.append(self.alone.choice([torch.clone, torch.norm, lambda t: t[-1] + 1])(tensor))

    def evaluate(self):
        with torch.no_grad():
            self.seen.append(self.loss())

    def keep(self):
        p = self.parameter(self.alone)
        self.kept.append(p.data if p.grad is None or self.alone.random() < 0.3 else p.grad)

    def free(self):
        self.kept = self.kept[1:]

    # What all do.

    def backward(self):
        self.loss().backward()

    def step(self):
        self.optimizer.step()

    def step_matrices(self):
        """Muon iterates in bfloat16, where a last bit of a gradient would show."""
        generator = torch.Generator().manual_seed(self.together.randrange(1000))
        for layer in self.model:
            values = torch.randn(WIDTH, WIDTH, generator=generator).to(rank_device())
            if layer.weight.grad is not None:
                layer.weight.grad.copy_(values)
        self.muon.step()

    def train(self):
        self.backward()
        self.step()
        self.optimizer.zero_grad()

    def zero_grad(self):
        self.optimizer.zero_grad(set_to_none=self.together.random() < 0.7)

    def clip(self):
        self.seen.append(nn.utils.clip_grad_norm_(self.model.parameters(), 0.1))

    @torch.no_grad()
    def write(self):
        p, value = self.parameter(self.together), self.together.uniform(0.5, 1.2)
        edits = [
            lambda: p.mul_(value),
            lambda: p[0].fill_(value),
            lambda: p.add_(p.flip(0), alpha=-0.1),
        ]
        self.together.choice([*edits, lambda: setattr(p, "data", p.data * value)])()

    @torch.no_grad()
    def write_in_scope(self):
        p = self.parameter(self.together)
        with lazyshard.collective() if self.sharded else torch.no_grad():
            p.sub_(p.flip(0) * 0.1 + p.mean() * 0.1)
            p.mul_(0.9)

    def barrier(self):
        dist.barrier(self.group)

    def actions(self):
        together = [self.train] * 3 + [self.backward, self.step, self.zero_grad, self.clip]
        together += [self.write, self.write, self.write_in_scope, self.barrier]
        return together + [self.step_matrices]

    def run(self):
        alone = [self.read, self.read, self.evaluate, self.keep, self.free]
        for _ in range(self.together.randrange(5, 20)):
            self.together.choice(self.actions())()
            for action in self.alone.choices(alone, k=self.alone.choice([0, 0, 1, 3])):
                self.dawdle(0.1)
                action()
        return self.seen + [p.detach().clone() for p in self.model.parameters()]


def through(layers, h):
    for layer in layers:
        h = torch.tanh(layer(h))
    return h


class CompiledProgram(Program):
    """A forward through all the layers, in any order, is one graph that is cut at each."""

    def forward(self, layers, h):
        if not self.sharded or not len(set(layers)) == len(layers) == len(self.model):
            return through(layers, h)
        with mock.patch.object(graph_cuts, "_SMALLEST_PIECE", 1):
            return torch.compile(through, fullgraph=True, dynamic=False)(layers, h)


def check_programs(seeds, kind=Program):
    """Returns how many values it compared."""
    compared = 0
    for seed in seeds:
        torch.manual_seed(seed)
        plain = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2 + seed % 4)).to(
            rank_device()
        )
        sharded = lazyshard.shard(
            copy.deepcopy(plain), max_gathered_bytes=[None, 400, 1500][seed % 3]
        )
        with averaging_by_hand([plain]):
            expected = kind(seed, plain, sharded=False).run()
        actual = kind(seed, sharded, sharded=True).run()
        torch.testing.assert_close(
            actual,
            expected,
            rtol=1e-4,
            atol=1e-5,
            msg=lambda text, seed=seed: f"seed {seed}: {text}",
        )
        compared += len(actual)
    return compared
