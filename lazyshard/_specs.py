"""Matches sharding specs to parameters and ranks."""

import fnmatch
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from lazyshard import _groups, _names, _torch_internals
from lazyshard._placement import ChunkShardingSpec, RemoteDevice


def as_spec(spec: Any) -> ChunkShardingSpec:
    if isinstance(spec, ChunkShardingSpec):
        return spec
    if type(spec).__name__ == "ChunkShardingSpec":  # torch's own.
        return ChunkShardingSpec(spec.dim, spec.placements)
    raise TypeError(f"lazyshard: a spec must be a ChunkShardingSpec, not {spec!r}.")


def _rank_of(placement: RemoteDevice, what: str) -> int:
    if placement.rank is not None:
        return placement.rank
    if placement.worker_name is None:
        raise ValueError(
            f"lazyshard: the spec of {what} has the placement '{placement}', which names no rank. "
            f"Write it as 'rank:0/{placement}'."
        )
    rank = _torch_internals.rank_of_worker(placement.worker_name)
    if rank is None:
        raise ValueError(
            f"lazyshard: the spec of {what} names the worker '{placement.worker_name}', whom no "
            "RPC agent knows. Use ranks, as in 'rank:0/cpu'."
        )
    return rank


def named_device(spec: ChunkShardingSpec, what: str) -> torch.device | None:
    """The device that the spec gives this rank; for another's, its type. None if it names none."""
    named = [p for p in spec.placements if p._device is not None]
    if len({p.device.type for p in named}) > 1:
        raise ValueError(f"lazyshard: the spec of {what} mixes kinds of device. Use one kind.")
    own = (p.device for p in named if _rank_of(p, what) == _groups.job_rank())
    return next(own, torch.device(named[0].device.type) if named else None)


def as_numbers(spec: ChunkShardingSpec, grid: _groups.Grid, what: str) -> list[int]:
    """The dimension, then each chunk's owner by its place in the row."""
    owners: list[int] = []
    for placement in spec.placements:
        rank = _rank_of(placement, what)
        place = grid.place_of(rank)
        if place is None:
            raise ValueError(
                f"lazyshard: the spec of {what} names rank {rank}, which is not in the group. "
                f"Its ranks are {[rank for row in grid.rows for rank in row]}."
            )
        if place in owners:
            raise ValueError(
                f"lazyshard: the spec of {what} gives rank {rank} two chunks. Name each rank once."
            )
        owners.append(place)
    return [spec.dim, *owners]


def match_specs(
    root: nn.Module, specs: Mapping[str, ChunkShardingSpec]
) -> tuple[dict[int, tuple[str, ChunkShardingSpec]], set[str]]:
    """The name and spec of each parameter that has one, by its id; and the patterns that matched.

    A full name beats a glob, and an earlier glob a later one.
    """
    parameters = dict(root.named_parameters(remove_duplicate=False)) if specs else {}
    bare = _names.canonical(parameters)
    found: dict[int, tuple[str, ChunkShardingSpec]] = {}
    used = set()
    for pattern in sorted(specs, key=lambda pattern: any(c in pattern for c in "*?[")):
        forms = {_names.unwrapped(pattern), _names.canonical([pattern])[pattern]}
        for name, parameter in parameters.items():
            names = {_names.unwrapped(name), bare[name]}
            if any(fnmatch.fnmatchcase(known, form) for known in names for form in forms):
                found.setdefault(id(parameter), (f"'{bare[name]}'", specs[pattern]))
                used.add(pattern)
    return found, used
