"""`RemoteDevice` and `ChunkShardingSpec`."""

import dataclasses
import fnmatch
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from lazyshard import _groups, _names, _native, _torch_internals


class RemoteDevice:
    """A device on a rank, on a named RPC worker, or here.

    It takes "rank:1/cuda:0", "trainer0/cpu", "rank:1", "trainer0", "cuda:0" or a `torch.device`.
    """

    def __init__(self, remote_device: "str | torch.device | RemoteDevice") -> None:
        is_known = isinstance(remote_device, str | torch.device | RemoteDevice)
        if not is_known and not _torch_internals.is_remote_device(remote_device):
            raise TypeError(
                "lazyshard: a remote device is a torch.device or a string such as "
                f"'rank:1/cuda:0', not {remote_device!r}."
            )
        # Only a string of UTF-8 can reach the parser.
        text = str(remote_device).encode(errors="backslashreplace").decode()
        self._text, self._worker, self._rank, self._device = _native.call(
            "_parse_remote_device", text.replace("\0", "\x7f")
        )

    @property
    def worker_name(self) -> str | None:
        name: str | None = self._worker
        return name

    @property
    def rank(self) -> int | None:
        rank: int | None = self._rank
        return rank

    @property
    def device(self) -> torch.device:
        """The CPU if none was named."""
        return self._device or torch.device("cpu")

    def _key(self) -> tuple[str | None, int | None, torch.device]:
        return self.worker_name, self.rank, self.device

    def __eq__(self, other: object) -> bool:
        return self._key() == other._key() if isinstance(other, RemoteDevice) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key())

    def __str__(self) -> str:
        return str(self._text)

    def __repr__(self) -> str:
        return f"RemoteDevice({self._text!r})"

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return RemoteDevice, (str(self),)


@dataclasses.dataclass(frozen=True)
class ShardMetadata:
    """Where one shard lies in its tensor, and who has it."""

    shard_offsets: list[int]
    shard_sizes: list[int]
    placement: RemoteDevice


@dataclasses.dataclass(frozen=True, init=False)
class ChunkShardingSpec:
    """Splits a tensor along `dim` as `torch.chunk` does, with chunk i at `placements[i]`.

    Ranks are numbered as in the whole job, and each may be named once.
    """

    dim: int
    placements: tuple[RemoteDevice, ...]

    def __init__(self, dim: int, placements: Iterable[str | torch.device | RemoteDevice]) -> None:
        if isinstance(dim, bool) or not hasattr(dim, "__index__"):
            raise TypeError(f"lazyshard: the dim of a spec must be an int, not {dim!r}.")
        if isinstance(placements, str):
            raise TypeError(f"lazyshard: placements must be a list, such as [{placements!r}].")
        object.__setattr__(self, "dim", operator.index(dim))
        object.__setattr__(self, "placements", tuple(map(RemoteDevice, placements)))
        if not self.placements:
            raise ValueError("lazyshard: a spec needs at least one placement.")

    def shards(self, size: Sequence[int]) -> list[ShardMetadata]:
        """One entry for each placement, for a tensor of that size. The last ones may be empty."""
        if not -len(size) <= self.dim < len(size):
            raise ValueError(
                f"lazyshard: a tensor of size {list(size)} has no dimension {self.dim}."
            )
        extent = size[self.dim]
        step = -(-extent // len(self.placements))
        found = []
        for index, placement in enumerate(self.placements):
            offsets, sizes = [0] * len(size), list(size)
            offsets[self.dim] = min(extent, index * step)
            sizes[self.dim] = min(step, extent - offsets[self.dim])
            found.append(ShardMetadata(offsets, sizes, placement))
        return found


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
