"""`shard_tensor`."""

import torch

from lazyshard import _groups, _hooks, _native, _options, _specs
from lazyshard._placement import ChunkShardingSpec
from lazyshard._tensor import ShardedTensor


def shard_tensor(
    tensor: torch.Tensor, spec: ChunkShardingSpec | None = None, *, group: _groups.Group = None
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
    device, numbers = tensor.device, []
    grid = _groups.resolve(group, device)
    with _options.on_every_rank(grid, device):
        if spec is not None:
            spec = _specs.as_spec(spec)
            numbers = _specs.as_numbers(spec, grid, "the tensor")
            device = _options.as_device(_specs.named_device(spec, "the tensor") or device)
    _hooks.install()
    sharded: ShardedTensor = _native.call("_shard_tensor", tensor, grid.lines, numbers, device)
    sharded.__class__ = ShardedTensor
    return sharded
