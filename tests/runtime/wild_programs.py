"""Random programs that are valid under DDP, and in which the ranks' values may differ.

Whatever a rank sees must be what it sees in the plain model.
"""

import contextlib
import copy
import datetime
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from cases.common import placed
from cases.gradients import WritesItsGradient
from parity import averaging_by_hand
from torch import nn

import lazyshard
from runtime.programs import WIDTH, Program


class Midway(Exception):
    pass


def raise_midway(*_):
    raise Midway


class WildProgram(Program):
    def __init__(self, seed, model, sharded, group):
        super().__init__(seed, model, sharded, group)
        self.wildness = self.together.choice([0, 0.2, 0.5])

    def dawdle(self, chance):
        super().dawdle(chance / 4)

    def number(self):
        """The same on every rank, or on all but one, or on none."""
        common, own = self.together.uniform(0.5, 1.2), self.alone.uniform(0.5, 1.2)
        odd = self.together.choice([None, *range(dist.get_world_size())])
        differs = self.together.random() < self.wildness and odd in (None, dist.get_rank())
        return own if differs else common

    def like(self, p):
        """Perhaps only one element differs."""
        value = torch.linspace(-0.3, 0.3, p.numel())
        value[self.together.choice([slice(None), self.together.randrange(p.numel())])] *= (
            self.number()
        )
        return placed(value.view(p.shape))

    @torch.no_grad()
    def write_an_operand(self):
        p = self.parameter(self.together)
        state = self.optimizer.state.get(p, {}).get("momentum_buffer")
        target = self.together.choice([t for t in (p, p, p.grad, state) if t is not None])
        value, number = self.like(p), self.number()
        edits = [
            lambda: target.add_(value),
            lambda: target.copy_(value),
            lambda: target.mul_(number),
            lambda: target.mul_(torch.tensor(number)),
            lambda: target.clamp_(max=number / 4),
            lambda: target[-1].copy_(value[-1]),
            lambda: torch._foreach_add_([target], [value], alpha=0.5),
            lambda: torch._foreach_mul_([target], [number]),
            lambda: setattr(target, "data", value),
        ]
        is_alike = self.together.random() < 0.3 and self.wildness == 0
        with lazyshard.collective() if is_alike and self.sharded else contextlib.nullcontext():
            self.together.choice(edits)()
        if self.together.random() < 0.3:
            dist.broadcast(target.data, 0, group=self.group)

    def assign_a_gradient(self):
        p = self.parameter(self.together)
        p.grad = self.like(p)
        if self.together.random() < 0.5:
            dist.all_reduce(p.grad, group=self.group)

    def write_a_gradient_in_backward(self):
        weight = self.together.choice(self.model).weight
        if self.together.random() >= self.wildness:
            weight.grad = None
        x = torch.full((2, WIDTH), self.alone.random(), requires_grad=True)
        WritesItsGradient.apply(placed(x), weight).square().mean().backward()

    def change_the_learning_rate(self):
        self.optimizer.param_groups[0]["lr"] = self.number() / 20

    @torch.no_grad()
    def write_alone(self):
        p, writer = self.parameter(self.together), self.together.randrange(dist.get_world_size())
        if self.together.random() >= self.wildness or writer == dist.get_rank():
            p.mul_(0.9)

    def train_beside_a_reader(self):
        p, done = self.parameter(self.alone), threading.Event()

        def read():
            values = []
            while not done.wait(0.0005):
                values.append(lazyshard.full_tensor(p))
            return values

        self.seen.append(before := p.detach().clone())
        with ThreadPoolExecutor(1) as pool:
            reader = pool.submit(read if self.alone.random() < 0.6 and self.sharded else list)
            try:
                self.train()
            finally:
                done.set()
        self.seen.append(after := p.detach().clone())
        assert all(value.equal(before) or value.equal(after) for value in reader.result())

    def fail_in_forward(self):
        if self.alone.random() < 0.5:
            with self.model[-1].register_forward_hook(raise_midway), contextlib.suppress(Midway):
                self.model[-1](self.model[0](placed(torch.ones(WIDTH))))

    def fail_in_backward(self):
        h = self.model[0](placed(torch.ones(WIDTH)))
        h.register_hook(raise_midway)
        with contextlib.suppress(Midway):
            self.model[-1](h).sum().backward()
        # A gradient is now partly averaged, as under DDP. Its aliases have a defined value again
        # only once it is zeroed in place.
        self.optimizer.zero_grad(set_to_none=False)
        self.optimizer.zero_grad()

    def fail_in_a_write(self):
        p = self.parameter(self.together)
        try:
            p.data.add_(placed(torch.ones(p.shape, dtype=torch.complex64)))
        except RuntimeError as error:
            if "can't be cast" not in str(error):
                raise

    def write_in_scope(self):
        """There the ranks vouch for their operands, so it takes a tensor that they all share."""
        if self.wildness == 0:
            super().write_in_scope()

    def actions(self):
        wild = [self.write_an_operand] * 4 + [self.assign_a_gradient, self.write_alone]
        wild += [self.write_a_gradient_in_backward, self.change_the_learning_rate]
        wild += [self.train_beside_a_reader, self.fail_in_forward]
        return super().actions() + wild + [self.fail_in_backward, self.fail_in_a_write]


def _run(program, window):
    """What it saw, and the error that ended it."""
    try:  # A slow rank may still be sharding when the others break a rule.
        lazyshard.shard(program.model, group=program.group, max_gathered_bytes=window)
        program.seen = program.run()
        with lazyshard.collective():  # The ranks meet, as they would at exit.
            pass
    except RuntimeError as error:
        return program.seen, str(error)
    return program.seen, None


def _judge(expected, seen, errors):
    try:
        torch.testing.assert_close(seen, expected[: len(seen)], rtol=1e-4, atol=1e-5)
    except AssertionError:
        return "wrong"
    if not any(errors):
        return "match" if len(seen) == len(expected) else "wrong"
    named = all(re.match(r"lazyshard: .*rank", error or "") for error in errors)
    named = named and any(re.search(r"'\d\.(weight|bias)'", error) for error in errors)
    return "error" if named and "timed out" not in str(errors) else f"unnamed: {errors}"


def judge_wild_programs(seeds):
    """For each seed: "match", "error", or what went wrong. It leaves groups behind."""
    verdicts, timeout, group = {}, datetime.timedelta(seconds=30), None
    for seed in seeds:
        group = group or dist.new_group(timeout=timeout)
        torch.manual_seed(seed)
        plain = placed(nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2 + seed % 3)))
        model = copy.deepcopy(plain)
        with averaging_by_hand([plain]):
            expected = WildProgram(seed, plain, False, group).run()
        seen, error = _run(WildProgram(seed, model, True, group), [None, 400, 1500][seed % 3])
        del model
        # Not a collective: a rank that has had no error would raise it there.
        store = dist.PrefixStore(f"{group.group_name}/{seed}", dist.group.WORLD.get_group_store())
        store.set(str(dist.get_rank()), error or "")
        errors = [store.get(str(rank)).decode() for rank in range(dist.get_world_size())]
        verdicts[seed] = _judge(expected, seen, errors)
        if any(errors):  # It may hold a collective that only some ranks have started.
            group = None
    return verdicts
