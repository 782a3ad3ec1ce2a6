"""`shard_tensor`."""

import torch

from lazyshard import _native
from lazyshard._core import groups
from lazyshard._core.placement import ChunkShardingSpec
from lazyshard._core.tensor import ShardedTensor
from lazyshard._module import options, specs
from lazyshard._patches import table


def shard_tensor(
    tensor: torch.Tensor, spec: ChunkShardingSpec | None = None, *, group: groups.Group = None
) -> ShardedTensor:
    """A sharded copy of rank 0's `tensor`. Every rank must call it.

    The result is a leaf, and requires a gradient if `tensor` does. That gradient is averaged and
    sharded as a parameter's is.

    Args:
        tensor: A dense tensor, of the same shape and dtype on every rank.
        spec: How to split it, and onto which devices. By default each rank gets an equal run of the
            elements, on the tensor's device.
        group: As for `shard`.
    """
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"lazyshard: shard_tensor takes a tensor, not {type(tensor).__name__}.")
    grid = groups.resolve(group, tensor.device)
    with options.on_every_rank(grid, tensor.device):
        dim, placements = (None, None) if spec is None else specs.as_native(specs.as_spec(spec))
    table.install()
    sharded: ShardedTensor = _native.shard_tensor(tensor, grid.names, dim, placements)
    sharded.__class__ = ShardedTensor
    return sharded
