import contextlib
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from cases.common import mse, placed, seeded, update
from ranks import rank_device

import lazyshard


@contextlib.contextmanager
def shared_folder():
    """One temporary folder for all ranks, with an awkward name."""
    with tempfile.TemporaryDirectory(" of thé run") as own:
        dist.broadcast_object_list(names := [own])
        yield Path(names[0])
        dist.barrier()


def on_first_rank(action):
    dist.barrier()
    if dist.get_rank() == 0:
        action()
    dist.barrier()


def train_alike(model, optimizer, steps):
    """Every rank has the same data, so the number of ranks changes nothing."""
    for step in steps:
        data = [placed(torch.randn(6, n, generator=seeded(step + n))) for n in (8, 4)]
        update(optimizer, mse(model, data))


def values(model):
    return [lazyshard.full_tensor(t).cpu() for t in model.state_dict().values()]


def from_meta(build, **options):
    with torch.device("meta"):
        model = build()
    return lazyshard.shard(model, device=rank_device(), **options)


def state_of(model, optimizer):
    whole = lambda state: {key: lazyshard.full_tensor(t).cpu() for key, t in state.items()}
    moments = [whole(optimizer.state.get(p, {})) for p in optimizer.param_groups[0]["params"]]
    return values(model), moments, float(optimizer.param_groups[0]["lr"])
