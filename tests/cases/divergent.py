"""Code in which the ranks use different parameters, or only one rank uses the model."""

import torch
import torch.distributed as dist
from torch import nn

from cases.common import WIDTH, Block, Net, batch, mse, placed, probe, seeded, sgd, train, update


def case_experts_differ_per_rank(env):
    """Route samples to experts so that each rank uses its own subset and one is never used."""

    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.ModuleList(Block() for _ in range(5))

        def forward(self, h, route):
            out = torch.zeros_like(h)
            for index in route.unique().tolist():
                out[route == index] = self.experts[index](h[route == index])
            return out

    class Mixture(Net):
        def forward(self, x, route):
            h = self.stem(x)
            for block in self.blocks:
                h = block(h, route)
            return self.head(h)

    model = env.wrap(Mixture(Experts))
    # Weight decay shows whether the unused expert gets no gradient or a zero one.
    opt = torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.1)
    for step in range(3):
        route = (placed(torch.arange(6)) % 2 + env.rank + step) % 4
        update(opt, mse(model, batch(env, step), route=route))
    return {"probe": probe(model, route=placed(torch.arange(5)))}


class Scheduled(Net):
    def forward(self, x, order=range(4)):
        h = self.stem(x)
        for index in order:
            h = self.blocks[index](h)
        return self.head(h)


def case_layer_drop(env):
    """Skip blocks at random, with each rank drawing its own choices."""
    model = env.wrap(Scheduled(depth=4))
    opt, rng, losses = sgd(model), seeded(env.rank), []
    for step in range(4):
        kept = [index for index in range(4) if torch.rand((), generator=rng) > 0.4]
        losses.append(update(opt, mse(model, batch(env, step), order=kept)))
    return {"losses": losses, "probe": probe(model)}


def case_block_order_differs(env):
    """Run all the blocks on every rank, but in a different order."""
    model = env.wrap(Scheduled(depth=4))
    opt, losses = sgd(model), []
    for step in range(3):
        order = [(index + env.rank + step) % 4 for index in range(4)]
        losses.append(update(opt, mse(model, batch(env, step), order=order)))
    return {"losses": losses, "probe": probe(model)}


def case_images_on_some_ranks(env):
    """Train a two-tower model when only one rank's batch has images at each step."""

    class TwoTowers(Net):
        def __init__(self):
            super().__init__()
            self.vision = nn.Sequential(nn.Conv2d(1, 4, 3), nn.Tanh(), nn.Conv2d(4, WIDTH, 3))

        def forward(self, x, images=None):
            h = self.encode(x)
            return self.head(h if images is None else h + self.vision(images).flatten(1))

    def pictures(count, seed):
        return placed(torch.randn(count, 1, 5, 5, generator=seeded(seed)))

    model = env.wrap(TwoTowers())
    opt, losses = sgd(model), []
    for step in range(4):
        images = pictures(6, step) if step % env.world == env.rank else None
        losses.append(update(opt, mse(model, batch(env, step), images=images)))
    return {"losses": losses, "probe": probe(model, images=pictures(5, 99))}


def case_uneven_validation_batches(env):
    """Validate with a different number of batches on each rank, then sum the loss over ranks."""
    model = env.wrap(Net())
    opt = sgd(model)
    train(env, model, opt, range(2))
    with torch.no_grad():
        total = sum(mse(model, batch(env, 50 + index)) for index in range(2 + env.rank))
    dist.all_reduce(total)
    return {"total": total, "losses": train(env, model, opt, range(2, 4)), "probe": probe(model)}


def case_rank0_evaluates(env):
    """Evaluate on rank 0 while the others wait at a barrier, then carry on training."""
    model = env.wrap(Net())
    opt, results = sgd(model), {}
    train(env, model, opt, range(2))
    if env.rank == 0:
        results["evaluation"] = probe(model)
    dist.barrier()
    return results | {"losses": train(env, model, opt, range(2, 4)), "probe": probe(model)}


def case_rank0_logs_norms(env):
    """Print weight and gradient norms on rank 0 while the others wait at a barrier."""
    model = env.wrap(Net())
    opt, norms = sgd(model), []
    for step in range(2):
        mse(model, batch(env, step)).backward()
        if env.rank == 0:
            for name, p in model.named_parameters():
                norms += [p.norm().item(), p.grad.norm().item()]
                print(name, norms[-2:])
        dist.barrier()
        opt.step()
        opt.zero_grad()
    return {"norms": norms, "probe": probe(model)}


def case_rank0_saves(env):
    """Save the state_dict on rank 0 only; after a barrier every rank loads that file."""
    model = env.wrap(Net())
    train(env, model)
    if env.rank == 0:
        torch.save(model.state_dict(), env.tmp / "weights.pt")
    dist.barrier()
    restored = Net()
    restored.load_state_dict(torch.load(env.tmp / "weights.pt"))
    return {"probe": probe(restored)}
