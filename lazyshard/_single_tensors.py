"""`shard_tensor`."""

import torch

from lazyshard import _groups, _hooks, _native
from lazyshard._tensor import ShardedTensor


def shard_tensor(
    tensor: torch.Tensor, spec: None = None, *, group: _groups.Group = None
) -> ShardedTensor:
    """A sharded copy of rank 0's `tensor`. Every rank must call it.

    The result is a leaf, and requires a gradient if `tensor` does. That gradient is averaged and
    sharded as a parameter's is.

    Args:
        tensor: A dense tensor, of the same shape and dtype on every rank.
        spec: None: each rank gets an equal run of the elements.
        group: As for `shard`.
    """
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"lazyshard: shard_tensor takes a tensor, not {type(tensor).__name__}.")
    if spec is not None:
        raise ValueError(f"lazyshard: spec must be None, not {spec!r}.")
    group_name = _groups.resolve(group, tensor.device)
    _hooks.install()
    sharded: ShardedTensor = _native.call("shard", tensor, group_name)
    sharded.__class__ = ShardedTensor
    return sharded
