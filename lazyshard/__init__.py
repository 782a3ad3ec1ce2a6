"""Sharded data parallelism for PyTorch that needs no change to the model or the training loop."""

import importlib as _importlib
import sys as _sys
from types import ModuleType as _ModuleType

from lazyshard import _library

# `python -m lazyshard.check` imports this first, and has to run even if the library does not build.
if not _library.is_tool_starting():
    _library.Target()  # Refuses a torch that is missing or too old, before anything imports it.

    from lazyshard._api.averaging import PeriodicModelAverager
    from lazyshard._api.model import shard, unshard
    from lazyshard._api.single_tensors import full_tensor, is_sharded, local_shard, shard_tensor
    from lazyshard._api.stats import Stats, stats
    from lazyshard._api.summary import summary
    from lazyshard._checkpoint import load, save
    from lazyshard._core.inputs import to_device
    from lazyshard._core.placement import ChunkShardingSpec, RemoteDevice, ShardMetadata
    from lazyshard._core.scopes import collective, gathered
    from lazyshard._core.tensor import ShardedTensor
    from lazyshard._ddp.wrapper import DistributedDataParallel
    from lazyshard._module.early_steps import step_in_backward
    from lazyshard._module.no_sync import no_sync
    from lazyshard._module.precision import MixedPrecision
    from lazyshard._module.summon import summon_full_params
    from lazyshard._native import cmake_prefix_path, library_path

__version__ = "0.1.0"

__all__ = [
    "ChunkShardingSpec",
    "DistributedDataParallel",
    "MixedPrecision",
    "PeriodicModelAverager",
    "RemoteDevice",
    "ShardMetadata",
    "ShardedTensor",
    "Stats",
    "cmake_prefix_path",
    "collective",
    "full_tensor",
    "gathered",
    "is_sharded",
    "library_path",
    "load",
    "local_shard",
    "no_sync",
    "save",
    "shard",
    "shard_tensor",
    "stats",
    "step_in_backward",
    "summary",
    "summon_full_params",
    "to_device",
    "unshard",
]

for _name in __all__:  # So that pickles hold public names.
    if _name in globals():
        globals()[_name].__module__ = __name__

# Older pickles of public functions name these modules.
for _name in (
    *("_backward", "_early_steps", "_inputs", "_model", "_scopes", "_single_tensors"),
    *("_stats", "_summary", "_summon", "_tensor"),
):
    _sys.modules[f"{__name__}.{_name}"] = _sys.modules[__name__]


def __getattr__(name: str) -> _ModuleType:
    if name in ("hf", "lightning"):
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
