"""Sharded data parallelism for PyTorch that needs no change to the model or the training loop."""

from lazyshard._model import shard, unshard
from lazyshard._native import cmake_prefix_path, library_path
from lazyshard._scopes import collective, gathered
from lazyshard._single_tensors import shard_tensor
from lazyshard._stats import Stats, stats
from lazyshard._tensor import ShardedTensor, full_tensor, is_sharded, local_shard

__version__ = "0.1.0"

__all__ = [
    "ShardedTensor",
    "Stats",
    "cmake_prefix_path",
    "collective",
    "full_tensor",
    "gathered",
    "is_sharded",
    "library_path",
    "local_shard",
    "shard",
    "shard_tensor",
    "stats",
    "unshard",
]

for _public in (ShardedTensor, Stats):
    _public.__module__ = __name__
