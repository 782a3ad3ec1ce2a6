"""`RemoteDevice` and `ChunkShardingSpec`."""

import dataclasses
import operator
from collections.abc import Iterable, Sequence

import torch

from lazyshard import _compat, _native


class RemoteDevice:
    """A device on a rank, on a named RPC worker, or here.

    It takes "rank:1/cuda:0", "trainer0/cpu", "rank:1", "trainer0", "cuda:0" or a `torch.device`.
    """

    def __init__(self, remote_device: "str | torch.device | RemoteDevice") -> None:
        is_known = isinstance(remote_device, str | torch.device | RemoteDevice)
        if not is_known and not _compat.is_remote_device(remote_device):
            raise TypeError(
                "lazyshard: a remote device is a torch.device or a string such as "
                f"'rank:1/cuda:0', not {remote_device!r}."
            )
        # Only a string of UTF-8 can reach the parser.
        text = str(remote_device).encode(errors="backslashreplace").decode()
        self._text, self._worker, self._rank, self._device = _native.parse_remote_device(
            text.replace("\0", "\x7f")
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
