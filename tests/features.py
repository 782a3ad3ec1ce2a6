"""The options of `shard` by name, so that a test can combine them."""

import functools

import torch
import torch.distributed as dist
from ranks import rank_device
from torch.utils._pytree import tree_map_only

import lazyshard


@functools.cache
def grid():
    """The job's ranks as two copies."""
    shape = 2, dist.get_world_size() // 2
    return dist.init_device_mesh(rank_device().type, shape, mesh_dim_names=("replicate", "shard"))


def odd_specs(model, ranks):
    """Other dimensions, other orders, and some of the ranks only."""
    placements = [f"rank:{rank}" for rank in range(ranks)]
    choices = [(-1, placements), (0, placements[::-1]), (-1, placements[:0:-1] or placements)]
    parameters = [
        name
        for name, p in model.named_parameters()
        if not torch.nn.parameter.is_lazy(p) and p.dim()
    ]
    return {
        name: lazyshard.ChunkShardingSpec(*choices[index % 4])
        for index, name in enumerate(parameters)
        if index % 4 < 3
    }


def options_for(features, model):
    row = dist.get_world_size() // (2 if "hybrid" in features else 1)
    options = {
        "shard_grad_op": lambda: {"strategy": "shard_grad_op"},
        "no_shard": lambda: {"strategy": "no_shard"},
        "hybrid": lambda: {"group": grid()},
        "offload": lambda: {"cpu_offload": True},
        "specs": lambda: {"specs": odd_specs(model, row)},
        "bfloat16": lambda: {
            "mixed_precision": lazyshard.MixedPrecision(torch.bfloat16, torch.float32)
        },
    }
    return {key: value for feature in features for key, value in options[feature]().items()}


def cast_by_hand(model, dtype):
    """Mixed precision on a plain model: a forward runs on casts of its inputs and parameters."""
    running = []

    def forward(module, *args, **kwargs):
        if running:
            return type(module).forward(module, *args, **kwargs)
        narrow = lambda t: t.to(dtype) if t.is_floating_point() else t
        args, kwargs = tree_map_only(torch.Tensor, narrow, (args, kwargs))
        casts = {p: narrow(p) for p in module.parameters()}
        places = [
            (m._parameters, *item) for m in module.modules() for item in m._parameters.items()
        ]
        running.append(module)
        for owner, name, p in places:
            owner[name] = casts.get(p)
        try:
            return type(module).forward(module, *args, **kwargs)
        finally:
            running.pop()
            for owner, name, p in places:
                owner[name] = p

    for module in model.modules():
        module.forward = functools.partial(forward, module)
