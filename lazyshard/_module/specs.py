"""Matches sharding specs to parameters, under the names that wrappers give them too."""

import fnmatch
from collections.abc import Mapping
from typing import Any

from torch import nn

from lazyshard import _compat, _native
from lazyshard._core.names import canonical, unwrapped
from lazyshard._core.placement import ChunkShardingSpec, RemoteDevice


def as_spec(spec: Any) -> ChunkShardingSpec:
    if isinstance(spec, ChunkShardingSpec):
        return spec
    if type(spec).__name__ == "ChunkShardingSpec":  # torch's own.
        return ChunkShardingSpec(spec.dim, spec.placements)
    raise TypeError(f"lazyshard: a spec must be a ChunkShardingSpec, not {spec!r}.")


def _with_rank(placement: RemoteDevice) -> str:
    """The native library knows no RPC workers, and reports one that is left."""
    name = placement.worker_name
    rank = None if name is None else _compat.rank_of_worker(name)
    if rank is None:
        return str(placement)
    _, slash, device = str(placement).partition("/")
    return f"rank:{rank}{slash}{device}"


def as_native(spec: ChunkShardingSpec) -> _native.Spec:
    return spec.dim, [_with_rank(placement) for placement in spec.placements]


def match_specs(
    root: nn.Module, specs: Mapping[str, ChunkShardingSpec]
) -> tuple[dict[int, ChunkShardingSpec], set[str]]:
    """The spec of each parameter that has one, by its id; and the patterns that matched.

    A full name beats a glob, and an earlier glob a later one.
    """
    parameters = dict(root.named_parameters(remove_duplicate=False)) if specs else {}
    bare = canonical(parameters)
    found: dict[int, ChunkShardingSpec] = {}
    used = set()
    for pattern in sorted(specs, key=lambda pattern: any(c in pattern for c in "*?[")):
        forms = {unwrapped(pattern), canonical([pattern])[pattern]}
        for name, parameter in parameters.items():
            names = {unwrapped(name), bare[name]}
            if any(fnmatch.fnmatchcase(known, form) for known in names for form in forms):
                found.setdefault(id(parameter), specs[pattern])
                used.add(pattern)
    return found, used
