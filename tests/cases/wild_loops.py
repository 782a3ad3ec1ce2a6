"""Optimizers and loops in which the ranks do different work."""

import contextlib

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from transformers.optimization import Adafactor

from cases.common import (
    OUT,
    PROBE,
    WIDTH,
    Block,
    Net,
    batch,
    mse,
    placed,
    probe,
    sgd,
    train,
    update,
)
from cases.wild import no_sync

# Optimizers


def case_transformers_adafactor(env):
    """Train with the Adafactor of transformers, which scales each step by the weight's size."""
    model = env.wrap(Net())
    opt = Adafactor(model.parameters(), lr=0.05, eps=(1e-6, 0.1), beta1=0.9, relative_step=False)
    return {"losses": train(env, model, opt), "probe": probe(model)}


class LowRankMomentum(torch.optim.Optimizer):
    """Keeps a matrix's momentum in the span of its first gradient's two main directions."""

    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            state = self.state[p]
            if p.ndim == 1:
                p.sub_(p.grad, alpha=0.1)
                continue
            if not state:
                state["basis"] = torch.linalg.svd(p.grad.data, full_matrices=False).U[:, :2]
                state["momentum"] = p.new_zeros(2, p.shape[1])
            state["momentum"].mul_(0.9).add_(state["basis"].t() @ p.grad)
            p.addmm_(state["basis"], state["momentum"], alpha=-0.1)


def case_low_rank_projection(env):
    """Project whole gradients with an SVD inside the step."""
    model = env.wrap(Net())
    return {"losses": train(env, model, LowRankMomentum(model.parameters())), "probe": probe(model)}


class RoundingSgd(torch.optim.Optimizer):
    """Updates in float32, then rounds to bfloat16 at random by adding noise to the low bits."""

    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            bits = (p.float() - 2**-12 * p.grad.float().sign()).view(torch.int32)
            bits.add_(torch.randint_like(bits, 1 << 16)).bitwise_and_(-(1 << 16))
            p.copy_(bits.view(torch.float32))


def case_stochastic_rounding(env):
    """Train bfloat16 weights with steps that ordinary rounding would lose (one seed for all)."""
    model = env.wrap(nn.Linear(WIDTH, OUT, dtype=torch.bfloat16))
    opt = RoundingSgd(model.parameters())
    for _ in range(4):
        update(
            opt, model(placed(torch.full((1, WIDTH), env.rank + 1.0, dtype=torch.bfloat16))).sum()
        )
    return {"weight": model.weight.detach().clone()}


class SparseExchange(torch.optim.Optimizer):
    """Each rank keeps its own momentum, and shares only its largest entries."""

    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            momentum = self.state[p].setdefault("momentum", torch.zeros_like(p))
            momentum.mul_(0.9).add_(p.grad)
            sent = momentum * (momentum.abs() > 0.5 * momentum.abs().max())
            momentum.sub_(sent)
            dist.all_reduce(sent)
            p.sub_(sent, alpha=0.05)


def case_momentum_kept_per_rank(env):
    """Never average the gradients: the optimizer exchanges a part of each rank's momentum."""
    model = env.wrap(Net())
    params = list(model.parameters())
    opt = SparseExchange(params)
    for step in range(3):
        for p, grad in zip(params, torch.autograd.grad(mse(model, batch(env, step)), params)):
            p.grad = grad
        opt.step()
    return {"probe": probe(model)}


def case_zero_redundancy_optimizer(env):
    """Train with torch's ZeroRedundancyOptimizer: each rank steps its own parameters."""
    model = env.wrap(Net())
    opt = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9)
    return {"losses": train(env, model, opt), "probe": probe(model)}


# Loops


def case_batch_norm_statistics_averaged(env):
    """Train with batch norm, and average its running statistics by hand before validating."""
    model = env.wrap(Net(lambda: nn.Sequential(nn.BatchNorm1d(WIDTH), Block())))
    losses = train(env, model)
    for buffer in model.buffers():
        if buffer.is_floating_point():
            dist.all_reduce(buffer)
            buffer /= env.world
    return {"losses": losses, "probe": probe(model.eval())}


def case_ranks_run_out_of_data(env):
    """Give the ranks different numbers of batches. One that has none left adds a zero loss."""
    model = env.wrap(Net())
    opt, batches = sgd(model), [batch(env, step) for step in range(2 + env.rank)]
    while True:
        active = torch.tensor(int(bool(batches)))
        dist.all_reduce(active)
        if not active:
            return {"probe": probe(model)}
        loss = mse(model, batches.pop()) if batches else 0 * model(placed(PROBE[:1])).sum()
        update(opt, loss * env.world / active)


def case_out_of_memory_on_one_rank(env):
    """Run out of memory in mid-forward on one rank, which retries with half of its batch."""

    class Limited(Block):
        def forward(self, h):
            h = super().forward(h)
            if len(h) > 6:
                raise torch.OutOfMemoryError("too many samples")
            return h

    model = env.wrap(Net(Limited))
    opt, sizes = sgd(model), []
    for step in range(3):
        x, y = batch(env, step, size=10 if env.rank == step % env.world else 6)
        try:
            loss = mse(model, (x, y))
        except torch.OutOfMemoryError:
            x, y = x[::2], y[::2]
            loss = mse(model, (x, y))
        sizes.append(len(x))
        update(opt, loss)
    return {"sizes": sizes, "probe": probe(model)}


def case_local_steps(env):
    """Each rank takes its own number of steps alone, and then they average the weights."""
    model = env.wrap(Net())
    opt = sgd(model, lr=0.05)
    train(env, model, opt, range(1))
    for round_ in range(2):
        with no_sync(env, model):
            train(env, model, opt, range(10 * round_, 10 * round_ + env.rank + round_))
        for p in model.parameters():
            dist.all_reduce(p.data)
            p.data.div_(env.world)
    return {"losses": train(env, model, opt), "probe": probe(model)}


def case_weights_assigned_on_rank0(env):
    """Rank 0 alone points the parameters at other tensors, and back at its old aliases."""
    model = env.wrap(Net())
    opt, results = sgd(model), {}
    for step in range(2):
        update(opt, mse(model, batch(env, step)))
        if env.rank == 0:
            kept = [p.data for p in model.parameters()]
            for p in model.parameters():
                p.data = p.data * 0.5
            results[f"halved{step}"], results[f"kept{step}"] = probe(model), kept[0].clone()
            for p, value in zip(model.parameters(), kept):
                p.data = value
    return {"probe": probe(model), **results}


def case_one_rank_clears_its_gradients(env):
    model = env.wrap(Net())
    opt = sgd(model)
    for step in range(3):
        mse(model, batch(env, step)).backward()
        if env.rank == 0:
            opt.zero_grad(set_to_none=step == 1)
        mse(model, batch(env, 10 + step)).backward()
        opt.step()
        opt.zero_grad(set_to_none=False)
    return {"probe": probe(model)}


def case_a_probe_trained_by_one_rank(env):
    model = env.wrap(Net())
    opt, results = sgd(model), {}
    for step in range(2):
        loss = mse(model, batch(env, step))
        if env.rank == env.world - 1:
            linear = placed(nn.Linear(OUT, 1))
            with no_sync(env, linear) if not env.sharded else contextlib.nullcontext():
                linear(probe(model).float()).square().sum().backward()
            results[f"gradient{step}"] = linear.weight.grad
        update(opt, loss)
    return {"probe": probe(model), **results}
