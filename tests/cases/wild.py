"""Gradients and weights that are made by hand, and may differ between the ranks for a while."""

import copy
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

import lazyshard
from cases.common import (
    Block,
    Net,
    adam,
    batch,
    mse,
    probe,
    sgd,
    train,
    update,
)
from cases.gradients import WritesItsGradient


def no_sync(env, model):
    if env.sharded:
        return lazyshard.no_sync(model)
    return mock.patch("torch.autograd.backward", torch.autograd.backward.__wrapped__)


def flat_gradient(model):
    return torch.cat([p.grad.flatten() for p in model.parameters()])


def pieces(flat, params):
    """Views of a flat tensor, one in the shape of each parameter."""
    return [part.view(p.shape) for part, p in zip(flat.split([p.numel() for p in params]), params)]


# Gradients made or edited by hand


def case_gradient_surgery(env):
    """Take two tasks' averaged gradients, remove their conflict and write the sum to .grad.data."""
    model = env.wrap(Net())
    params, opt, overlaps = list(model.parameters()), sgd(model), []
    for step in range(3):
        x, y = batch(env, step)
        tasks = []
        for target in (y, -y):
            opt.zero_grad()
            mse(model, (x, target)).backward()
            tasks.append(flat_gradient(model))
        a, b = tasks
        overlaps.append(torch.dot(a, b).item())
        conflict = min(overlaps[-1], 0)
        merged = a + b - conflict * (a / a.square().sum() + b / b.square().sum())
        for p, grad in zip(params, pieces(merged, params)):
            p.grad.data = grad.clone()
        opt.step()
    return {"overlaps": overlaps, "probe": probe(model)}


def case_clipped_locally_then_reduced(env):
    """Copy each rank's own clipped gradient into .grad, then all-reduce it by hand."""
    model = env.wrap(Net())
    params, opt = list(model.parameters()), sgd(model)
    mse(model, batch(env, 0)).backward()  # an ordinary first step
    opt.step()
    for step in range(1, 3):
        local = torch.autograd.grad(mse(model, batch(env, step)), params)
        for p, grad in zip(params, local):
            p.grad.copy_(grad / max(1, grad.norm() / 0.1))
            dist.all_reduce(p.grad)
            p.grad.div_(env.world)
        opt.step()
    return {"probe": probe(model)}


class SelfAccumulatingLinear(WritesItsGradient):
    """It accumulates with one op, addmm_."""

    @staticmethod
    def backward(ctx, grad):
        if ctx.weight.grad is None:
            ctx.weight.grad = torch.zeros_like(ctx.weight)
        ctx.weight.grad.addmm_(grad.t(), ctx.x)
        return grad @ ctx.weight, None


class BufferReturningLinear(SelfAccumulatingLinear):
    """The same, but it takes the sum out of .grad and hands it to autograd."""

    @staticmethod
    def backward(ctx, grad):
        grad_x, _ = SelfAccumulatingLinear.backward(ctx, grad)
        total, ctx.weight.grad = ctx.weight.grad, None
        return grad_x, total


def train_fused(env, linear, micro_batches):
    class Fused(Block):
        def forward(self, h):
            return h + self.down(F.gelu(linear.apply(self.norm(h), self.up.weight) + self.up.bias))

    model = env.wrap(Net(Fused))
    opt = sgd(model, lr=0.05)
    for step in range(3):
        for micro in range(micro_batches):
            mse(model, batch(env, 10 * step + micro)).backward()
        opt.step()
        opt.zero_grad()
    return {"probe": probe(model)}


def case_accumulation_fused_into_backward(env):
    """Let a layer's backward add to the earlier micro-batch's gradient and return the sum."""
    return train_fused(env, BufferReturningLinear, micro_batches=2)


def case_uneven_micro_batches(env):
    """Split each rank's batch into its own number of parts, and synchronise only on the last."""
    model = env.wrap(Net())
    opt = sgd(model)
    for step in range(3):
        count = 1 + (env.rank + step) % 3
        *early, last = zip(*(tensor.chunk(count) for tensor in batch(env, step)))
        with no_sync(env, model):
            for data in early:
                (mse(model, data) / count).backward()
        update(opt, mse(model, last) / count)
    return {"probe": probe(model)}


# Weights written by hand


class Sam(torch.optim.SGD):
    """Takes the gradient a little way uphill, and applies it where it started."""

    @torch.no_grad()
    def step(self, closure):
        params = self.param_groups[0]["params"]
        scale = 0.2 / torch.stack([p.grad.norm() for p in params]).norm()
        for p in params:
            self.state[p]["start"] = p.data.clone()
            p.add_(p.grad * scale)
        self.zero_grad()
        with torch.enable_grad():
            closure()
        for p in params:
            p.data = self.state[p]["start"]
        super().step()


def case_sam_with_closure(env):
    """Minimise sharpness with an optimizer that runs the second pass inside its step."""
    model = env.wrap(Net())
    opt = Sam(model.parameters(), lr=0.1, momentum=0.9)
    for step in range(3):
        data = batch(env, step)
        mse(model, data).backward()
        opt.step(lambda data=data: mse(model, data).backward())
        opt.zero_grad()
    return {"probe": probe(model)}


def case_sam_per_rank(env):
    """Let each rank climb along its own gradient, and average only the second gradient."""
    model = env.wrap(Net())
    params, opt = list(model.parameters()), sgd(model)
    for step in range(3):
        data = batch(env, step)
        with no_sync(env, model):
            mse(model, data).backward()
        with torch.no_grad():
            start, scale = [p.clone() for p in params], 0.2 / flat_gradient(model).norm()
            for p in params:
                p.add_(p.grad * scale)
        opt.zero_grad()
        mse(model, data).backward()
        with torch.no_grad():
            for p, value in zip(params, start):
                p.copy_(value)
        opt.step()
        opt.zero_grad()
    return {"probe": probe(model)}


def case_data_dependent_init(env):
    """Scale a layer to each rank's first batch, then broadcast rank 0's result."""
    model = env.wrap(Net())
    with torch.no_grad():
        spread, centre = torch.std_mean(model(batch(env, 99, size=32)[0]), dim=0)
        model.head.weight.div_(spread[:, None])
        model.head.bias.sub_(centre).div_(spread)
    for p in model.head.parameters():
        dist.broadcast(p.data, src=0)
    return {"losses": train(env, model, sgd(model, lr=0.02)), "probe": probe(model)}


def case_parameters_in_one_buffer(env):
    """Make the weights and gradients views of two flat buffers, and step only the buffer."""
    model = Net()
    params = list(model.parameters())
    flat = nn.Parameter(torch.cat([p.detach().flatten() for p in params]))
    flat.grad = torch.zeros_like(flat)
    for p, data, grad in zip(params, pieces(flat.data, params), pieces(flat.grad, params)):
        p.data, p.grad = data, grad
    model, opt = env.wrap(model), torch.optim.SGD([flat], lr=0.1, momentum=0.9)
    for step in range(3):
        mse(model, batch(env, step)).backward()
        opt.step()
        flat.grad.zero_()
    return {"probe": probe(model)}


def case_average_swapped_in_on_rank0(env):
    """On rank 0 alone, copy averaged weights into the model, validate, and copy the old back."""
    model = env.wrap(Net())
    params, opt, results = list(model.parameters()), sgd(model), {}
    averages = [p.detach().clone() for p in params]
    for step in range(3):
        update(opt, mse(model, batch(env, step)))
        torch._foreach_lerp_(averages, [p.detach() for p in params], 0.3)
        if env.rank == 0:
            current = [p.detach().clone() for p in params]
            for p, value in zip(params, averages):
                p.data.copy_(value)
            results[f"validation{step}"] = probe(model)
            for p, value in zip(params, current):
                p.data.copy_(value)
        dist.barrier()
    return {"probe": probe(model), **results}


def case_weights_broadcast_to_samplers(env):
    """Broadcast the weights from rank 0 into the other ranks' plain copies, used for sampling."""
    model, sampler = env.wrap(Net()), Net()
    opt = sgd(model)
    for step in range(2):
        update(opt, mse(model, batch(env, step)))
        for p, served in zip(model.parameters(), sampler.parameters()):
            dist.broadcast(p.data if env.rank == 0 else served.data, src=0)
    return {"sampled": probe(sampler), "probe": probe(model)}


def case_momentum_teacher(env):
    """Hold a frozen teacher inside the model, and move it towards the student in forward."""

    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.student = Net()
            self.teacher = copy.deepcopy(self.student).requires_grad_(False)

        def forward(self, x):
            for slow, fast in zip(self.teacher.parameters(), self.student.parameters()):
                slow.data = 0.7 * slow.data + 0.3 * fast.data
            return self.student(x) - 0.5 * self.teacher(x)

    model = env.wrap(Pair())
    return {"losses": train(env, model), "probe": probe(model)}


def case_pruning_during_training(env):
    """Prune by global magnitude halfway through, train on, then make the pruning permanent."""
    model = env.wrap(Net())
    opt = sgd(model)
    losses = train(env, model, opt, range(2))
    targets = [(block.up, "weight") for block in model.blocks]
    prune.global_unstructured(targets, prune.L1Unstructured, amount=0.4)
    losses += train(env, model, opt, range(2, 4))
    for target in targets:
        prune.remove(*target)
    zeros = [int((layer.weight == 0).sum()) for layer, _ in targets]
    return {"losses": losses, "zeros": zeros, "probe": probe(model)}


def case_load_with_assign(env):
    """Load a checkpoint with assign=True after wrapping, then make the optimizer and train."""
    model = env.wrap(Net())
    model.load_state_dict(Net().state_dict(), assign=True)
    return {"loaded": probe(model), "losses": train(env, model, adam(model)), "probe": probe(model)}


def case_gradients_cleared_as_backward_starts(env):
    """What was there is far larger than what comes, or not even finite."""
    model, seen = env.wrap(Net()), {}
    for name, old, clears in [
        ("huge", 1e9, True),
        ("inf", torch.inf, True),
        ("one", 1, env.rank == 0),
    ]:
        model.zero_grad()
        (old * mse(model, batch(env, 0))).backward()
        loss = mse(model, batch(env, 1))
        if clears:
            loss.register_hook(lambda _: model.zero_grad())
        loss.backward()
        seen[name] = flat_gradient(model)
    return seen


def case_gradients_that_one_rank_chooses(env):
    model = env.wrap(Net())
    opt, bias = sgd(model), model.head.bias
    mse(model, batch(env, 0)).backward()
    old = bias.grad
    opt.zero_grad()
    mse(model, batch(env, 1)).backward()
    if env.rank == 0:
        bias.grad = old
    update(opt, mse(model, batch(env, 2)))
    if env.rank == 0:
        bias.grad = torch.ones_like(bias)
    opt.step()
    return {"probe": probe(model)}
