"""Meshes, and a training run whose results compare with those of one unsharded model."""

import difflib
import functools

import torch
import torch.distributed as dist
from dispatch.test_modes import OpLog
from ranks import rank_device
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

import lazyshard

assert_near = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=2e-5)


def assert_same_ops(got, want):
    lines = difflib.unified_diff([*map(str, want)], [*map(str, got)], n=1)
    assert got == want and want, "\n".join(lines)


@functools.cache
def mesh_of(outer, inner):
    """Its dimensions are "dp" and "mp", which the model is split over."""
    assert outer * inner == dist.get_world_size()
    return init_device_mesh(rank_device().type, (outer, inner), mesh_dim_names=("dp", "mp"))


@torch.no_grad()
def whole(tensor):
    tensor = lazyshard.full_tensor(tensor)
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).cpu()


def local_bytes(tensors):
    return sum((t.to_local() if isinstance(t, DTensor) else t).nbytes for t in tensors)


def by_kind(parameters):
    """torch's foreach ops take no mixture of DTensors and plain tensors."""
    return [[p for p in parameters if isinstance(p, DTensor) == kind] for kind in (True, False)]


def clip_by_global_norm(parameters, most):
    if not all(kinds := by_kind(parameters)):
        return whole(nn.utils.clip_grad_norm_(parameters, most))
    apart, rest = (nn.utils.get_total_norm([p.grad for p in kind]) for kind in kinds)
    norm = torch.hypot(apart.full_tensor(), rest)
    for kind in kinds:
        nn.utils.clip_grads_with_norm_(kind, most, norm)
    return whole(norm)


class Run:
    """`backward(model, seed)` adds one batch's gradients."""

    def __init__(self, model, backward, **options):
        self.model, self.backward = model, backward
        groups = [{"params": [p]} for p in model.parameters()]  # Alike, whichever are DTensors.
        self.optimizer = torch.optim.AdamW(groups, lr=0.01, eps=1e-3, **options)

    def weights(self):
        return {name: whole(p) for name, p in self.model.named_parameters()}

    def train(self, steps=range(3)):
        seen = []
        for step in steps:
            for seed in range(step, 2 * step + 1):  # Later steps accumulate.
                self.backward(self.model, seed)
            seen.append(clip_by_global_norm(list(self.model.parameters()), 0.3))
            seen.append([whole(p.grad) for p in self.model.parameters()])
            self.optimizer.step()
            self.optimizer.zero_grad(set_to_none=step != 1)
        return seen, self.weights()

    def save(self, path):
        lazyshard.save(path, self.model, self.optimizer)

    def load(self, path):
        lazyshard.load(path, self.model, self.optimizer)
        return self

    def moments(self):
        return [state["exp_avg"] for state in self.optimizer.state.values()]

    def ops(self):
        """What a dispatch mode sees of a step, once the libraries' caches are warm."""
        for _ in range(2):
            with OpLog() as log:
                self.backward(self.model, 0)
                self.optimizer.step()
            self.optimizer.zero_grad()
        return log.ops
