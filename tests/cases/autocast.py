"""Autocast, whose casts of weights stay lazy."""

import torch
from ranks import rank_device
from torch.utils.checkpoint import checkpoint

from cases.common import PROBE, Net, batch, mse, placed, probe, sgd, tolerance, update


def low(dtype=torch.bfloat16, enabled=True):
    return torch.autocast(rank_device().type, dtype=dtype, enabled=enabled)


@tolerance(5e-3)
def case_autocast_in_changing_dtypes(env):
    """What travels narrow in one step is needed in full, or in the other dtype, in the next."""
    model = env.wrap(Net(depth=4))
    opt, losses = sgd(model, lr=0.02), []
    for step, dtype in enumerate(
        [torch.bfloat16] * 3 + [None, torch.half, torch.half, torch.bfloat16]
    ):
        with low(dtype, enabled=dtype is not None):
            loss = mse(model, batch(env, step))
        if step == 2 and env.rank == 0:
            losses.append(probe(model).sum().item())
        losses.append(update(opt, loss))
    return {"losses": losses, "probe": probe(model)}


def case_autocast_gradients_are_exact(env):
    """Nothing is stepped, so rounding cannot build up: narrow gathers must lose nothing."""
    model, gradients = env.wrap(Net(depth=4)), []
    for step in range(4):
        x, y = batch(env, step)
        with low():
            h = checkpoint(model.encode, x, use_reentrant=False) if step == 3 else model.encode(x)
            loss = (model.head(h) - y).square().mean() + model.head.weight.square().sum()
        loss.backward()
        gradients.append(torch.cat([p.grad.flatten() for p in model.parameters()]))
        model.zero_grad()
    return {"gradients": torch.stack(gradients)}


def case_a_cast_keeps_its_value(env):
    model = env.wrap(Net())
    weight = model.head.weight.detach()
    with low():
        written, stepped, edited, printed = (weight.to(torch.bfloat16) for _ in range(4))
        other = model.stem.weight.detach().bfloat16()[1:].t()
    edited[env.rank % 4].zero_()
    text = [ord(letter) for letter in repr(printed)]
    weight.mul_(2)
    update(sgd(model), model(placed(PROBE)).sum())
    return {"casts": torch.stack([written, stepped, edited]), "other": other.tolist(), "text": text}
