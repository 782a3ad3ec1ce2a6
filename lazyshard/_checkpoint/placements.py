"""Where the elements of a DTensor's local tensor lie in the whole one."""

import functools
from typing import Any, NamedTuple

import torch

from lazyshard import _compat


class Run(NamedTuple):
    """Indices along one dimension that are consecutive in both tensors."""

    local: int
    whole: int
    length: int


@functools.cache
def _runs(dim: int, size: int, cuts: tuple[tuple[Any, int, int], ...]) -> list[Run]:
    with _compat.no_function_modes(), _compat.without_modes():
        indices = torch.arange(size, device="cpu").view(*[1] * dim, size)
        for placement, count, coordinate in cuts:
            indices = _compat.chunk_under(placement, indices, count, coordinate)
        indices = indices.flatten()
        shifts = indices - torch.arange(len(indices), device="cpu")
        shifts, lengths = (t.tolist() for t in shifts.unique_consecutive(return_counts=True))
    runs, local = [], 0
    for shift, length in zip(shifts, lengths):
        runs.append(Run(local, local + shift, length))
        local += length
    return runs


def _splits(dtensor: Any) -> list[tuple[Any, int, int]]:
    mesh = dtensor.device_mesh
    return list(zip(dtensor.placements, mesh.shape, mesh.get_coordinate()))


def runs_of(dtensor: Any) -> list[list[Run]]:
    """For each dimension."""
    if any(placement.is_partial() for placement in dtensor.placements):
        raise ValueError("lazyshard: the state holds a partial DTensor. Redistribute it first.")
    runs = [
        _runs(dim, size, tuple(s for s in _splits(dtensor) if getattr(s[0], "dim", None) == dim))
        for dim, size in enumerate(dtensor.shape)
    ]
    local = list(_compat.local_of(dtensor).shape)
    if local != (placed := [sum(run.length for run in own) for own in runs]) and all(placed):
        raise ValueError(
            f"lazyshard: a DTensor of shape {list(dtensor.shape)} has a local tensor of shape "
            f"{local}, where its placements give {placed}. Make it with distribute_tensor."
        )
    return runs


def is_first_copy(dtensor: Any) -> bool:
    """Of those along the mesh's dimensions that replicate it."""
    return not any(p.is_replicate() and coordinate for p, _, coordinate in _splits(dtensor))
