"""Makes a step of saving or loading fail on every rank if it fails on one."""

import abc
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from lazyshard import _compat, _native
from lazyshard._core import groups, wrappers
from lazyshard._core.tensor import is_sharded

_KINDS = FileNotFoundError, OSError, ValueError, RuntimeError


def root_cause(error: BaseException) -> BaseException:
    from torch.distributed.checkpoint import CheckpointException

    while isinstance(error, CheckpointException):
        error = next(iter(error.failures.values()))[0]
    return error


def identity_of_file(path: Path) -> str:
    status = path.stat()
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns}"


def check_same_values(
    sharded: list[torch.Tensor],
    source: str,
    read_wholes: Callable[[], Iterable[torch.Tensor]],
    first_text: Callable[[str], str],
) -> None:
    """Collective. Raises unless the ranks are about to load the same values into `sharded`.

    Equal `source` texts prove that. Otherwise each rank reads the tensors whole, to compare them.
    """
    if not first_text("differs" if first_text(source) != source else ""):
        return
    prints, rank = [], groups.global_rank()
    try:
        prints = [str(_native.fingerprint(whole)) for whole in read_wholes()]
        problem = ""
    except BaseException as error:
        if not isinstance(cause := root_cause(error), Exception):
            raise
        problem = f"rank {rank} cannot read its checkpoint: {str(cause)[:500]}"
    leader, *firsts = first_text(" ".join([str(rank), *prints])).split()
    for tensor, first, own in zip(sharded, firsts, prints):
        if first != own and not problem:
            problem = (
                f"ranks {leader} and {rank} are loading different checkpoints, which differ in "
                f"{_native.name_of(tensor)}. Broadcast the path from one rank"
            )
    if problem := first_text(problem.encode(errors="backslashreplace").decode()):
        raise ValueError(f"lazyshard: {problem}. Nothing has been changed.")


def _gathered_first(group: dist.ProcessGroup | None, text: str) -> str:
    texts = [text] * dist.get_world_size(group)
    dist.all_gather_object(texts, text, group)
    return next(filter(None, texts), "")


Place = tuple[tuple[int, ...], tuple[int, ...]]  # This rank's row and column.


def _place_of(sharded: torch.Tensor) -> Place:
    return tuple(_native.row_of(sharded)), tuple(_native.column_of(sharded))


class Meeting(abc.ABC):
    """The ranks of one save or load."""

    def __init__(self, function: str) -> None:
        self._function = function
        self.rank = groups.global_rank()
        self.is_first = True

    @abc.abstractmethod
    def first_text(self, text: str) -> str:
        """Collective. The text of the lowest rank that has one."""

    @abc.abstractmethod
    def members(self) -> list[int]:
        """Global ranks: at least those that split the first sharded tensor with this one."""

    def are_alike(self, text: str) -> bool:
        """Collective."""
        return not self.first_text("!" * (self.first_text(text) != text))

    @contextlib.contextmanager
    def together(self, outcome: str) -> Iterator[None]:
        """Collective. `outcome` is a sentence on what a failure leaves behind."""
        cause, text = None, ""
        try:
            yield
        except dist.DistError:
            raise
        except BaseException as error:  # As DCP's own errors are.
            cause = root_cause(error)
            if not isinstance(cause, Exception):
                raise cause from None
            kind = next((i for i, kind in enumerate(_KINDS) if isinstance(cause, kind)), -1)
            reason = str(cause).removeprefix("lazyshard: ").rstrip(".")
            reason = reason if len(reason) < 800 else f"{reason[:500]} ... {reason[-200:]}"
            text = f"{kind} {self._function} failed on rank {self.rank}: {reason}."
        if text := self.first_text(text):
            kind_text, _, message = text.partition(" ")
            raise _KINDS[int(kind_text)](f"lazyshard: {message} {outcome}".rstrip()) from cause


class Ranks(Meeting):
    """Those that have parts of some parameters. For plain ones, this rank alone or the whole job.

    They are joined along several axes if there are DTensors, or parts with a group of their own.
    """

    def __init__(self, parameters: list[torch.Tensor], function: str, whole_job: bool) -> None:
        super().__init__(function)
        anchors: dict[Place, torch.Tensor] = {}  # One sharded tensor for each grid.
        for tensor in filter(is_sharded, wrappers.inner(parameters)):
            anchors.setdefault(_place_of(tensor), tensor)
        self._axes = [functools.partial(_native.first_text, t, function) for t in anchors.values()]
        self.grids = [_native.identify_ranks(anchor) for anchor in anchors.values()]
        rank = str(self.rank)
        self._in_first_row = {
            place: int(axis(rank * _native.is_first_rank(anchor))) in place[0]
            for (place, anchor), axis in zip(anchors.items(), self._axes)
        }
        meshes = {p.device_mesh: None for p in parameters if _compat.is_dtensor(p)}  # type: ignore[attr-defined]
        others: list[Any] = [group for mesh in meshes for group in mesh.get_all_groups()]
        if whole_job and dist.is_initialized() and not anchors and not others:
            others = [None]
        self._axes += [functools.partial(_gathered_first, g) for g in dict.fromkeys(others)]
        first = self.first_text(rank)
        self.is_first = first == rank
        # Values of a rank's own go back to it only where this is as it was.
        self.world = [dist.get_world_size() if dist.is_initialized() else 1, int(first)]
        self.needs_groups = bool(others)
        self.has_several_axes = len(self._axes) > 1

    def members(self) -> list[int]:
        return next((list(row) for row, _ in self._in_first_row), [self.rank])

    def writes(self, sharded: torch.Tensor) -> bool | None:
        """Whether this rank is in the first of the rows that have it. None if another model's."""
        return self._in_first_row.get(_place_of(sharded))

    def first_text(self, text: str) -> str:
        text = text.encode(errors="backslashreplace").decode()
        for axis in self._axes:
            text = axis(text)
        return text
