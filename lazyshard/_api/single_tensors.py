"""`shard_tensor`, and the questions that can be asked of one tensor."""

import torch

from lazyshard import _native
from lazyshard._core import groups, wrappers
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


def is_sharded(tensor: object) -> bool:
    """Whether `tensor` is a sharded tensor, a view of one, or a wrapper of one, as a DTensor is."""
    return wrappers.holds_shards(tensor)


def local_shard(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's elements of a sharded tensor: flat, in memory order, and not a copy.

    Edits through it reach the tensor. After a write to the tensor, call this again.
    """
    if wrappers.is_wrapper(carrier := wrappers.carrier_of(tensor)):
        names = ", ".join(wrappers.children_of(carrier))
        raise TypeError(
            f"lazyshard: a {type(carrier).__name__} has several inner tensors. Give local_shard "
            f"one of them: {names}."
        )
    return _native.local_shard(carrier)


def full_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """A plain copy of the whole value, outside autograd. Any rank may call it alone.

    The copy of a DTensor is a DTensor, whose local tensor is plain.
    """
    return wrappers.rebuilt(tensor, _native.full_tensor)
