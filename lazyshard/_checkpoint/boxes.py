"""A rank's elements of a tensor, as the rectangular boxes that checkpoint formats speak of."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from lazyshard import _compat, _native
from lazyshard._checkpoint.placements import Run, runs_of
from lazyshard._core.scopes import overwriting
from lazyshard._core.tensor import is_sharded
from lazyshard._core.wrappers import is_wrapper, peeled

_being_loaded: dict[int, bool] = {}  # By storage: whether this rank has begun to write to it.


class Box(NamedTuple):
    offsets: tuple[int, ...]
    data: torch.Tensor  # An alias of the elements.
    owner: int = 0  # The id of its tensor's storage.

    def to_write(self) -> torch.Tensor:
        """`data`, for a load that is about to write to it."""
        if self.owner in _being_loaded:
            _being_loaded[self.owner] = True
        return self.data

    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(at, at + size) for at, size in zip(self.offsets, self.data.shape))


def cut(shape: Sequence[int], begin: int, end: int) -> Iterator[tuple[list[int], list[int]]]:
    """The offsets and sizes of the boxes that make up a run of a row-major array, in order."""
    if begin >= end:
        return
    if not shape:
        yield [], []
        return
    row = math.prod(shape[1:])
    while begin < end:
        index, within = divmod(begin, row)
        if within == 0 and (rows := (end - begin) // row):
            yield [index] + [0] * len(shape[1:]), [rows, *shape[1:]]
            begin += rows * row
        else:
            stop = min(row, within + end - begin)
            for offsets, sizes in cut(shape[1:], within, stop):
                yield [index, *offsets], [1, *sizes]
            begin += stop - within


def has_boxes(tensor: object) -> bool:
    """False for a plain tensor, and for a view that shows a sharded one in part or reshaped."""
    if not isinstance(tensor, torch.Tensor):
        return False
    if is_sharded(local := peeled(tensor)):
        return bool(_native.local_place(local))
    return _compat.is_dtensor(tensor) and not is_wrapper(local)


def _placed(box: Box, runs: Sequence[Run]) -> Iterator[Box]:
    """What one run in each dimension has of a local tensor's box, as a box of the DTensor."""
    offsets, data = [], box.data
    for dim, (start, run) in enumerate(zip(box.offsets, runs)):
        begin, end = max(start, run.local), min(start + data.size(dim), run.local + run.length)
        if begin >= end:
            return
        offsets.append(begin - run.local + run.whole)
        data = data.narrow(dim, begin - start, end - begin)
    yield Box(tuple(offsets), data, box.owner)


def boxes_of(tensor: torch.Tensor) -> list[Box]:
    """A plain tensor is one box. So is an empty one, which would otherwise go unlisted."""
    origin = (0,) * tensor.dim()
    if _compat.is_dtensor(tensor) and tensor.numel():
        pairs = itertools.product(boxes_of(peeled(tensor)), itertools.product(*runs_of(tensor)))
        return [part for box, runs in pairs for part in _placed(box, runs)]
    if not (is_sharded(tensor := peeled(tensor)) and (place := _native.local_place(tensor))):
        return [Box(origin, tensor.detach())]
    dim, begin = place
    owner = _compat.storage_id(tensor)
    if owner not in _being_loaded:
        _native.check_initialized(tensor)
    local = _native.local_elements(tensor)
    if tensor.numel() == 0:
        return [Box(origin, local.new_empty(tensor.shape))]
    if dim >= 0:
        corner = (*origin[:dim], begin, *origin[dim + 1 :])
        return [Box(corner, local, owner)] if local.numel() else []
    order = sorted(range(tensor.dim()), key=lambda d: -tensor.stride()[d])
    back = [order.index(d) for d in range(tensor.dim())]
    found, used = [], 0
    for offsets, sizes in cut([tensor.size(d) for d in order], begin, begin + local.numel()):
        data = local.narrow(0, used, math.prod(sizes)).view(sizes).permute(back)
        found.append(Box(tuple(offsets[d] for d in back), data, owner))
        used += data.numel()
    return found


@contextlib.contextmanager
def loading(sharded: list[torch.Tensor]) -> Iterator[list[bool]]:
    """Collective. The body fills boxes of `sharded`. Afterwards the list says which tensors any
    rank wrote to. If the body raised on any rank, those cannot be read until they are filled again.
    """
    owners = [_compat.storage_id(tensor) for tensor in sharded]
    changed: list[bool] = []

    def end(completed: bool) -> bool:
        own = [_being_loaded[owner] for owner in owners]
        *changed[:], failed = _native.end_overwrite(sharded, own, completed)
        return bool(failed)

    with overwriting(sharded):
        _being_loaded.update(dict.fromkeys(owners, False))
        try:
            try:
                yield changed
            except BaseException:
                with contextlib.suppress(dist.DistError):  # The body's error says more.
                    end(completed=False)
                raise
            if end(completed=True):
                raise RuntimeError(
                    "lazyshard: the load failed on another rank. Look for that rank's own error, "
                    "and load again on every rank."
                )
        finally:
            for owner in owners:
                _being_loaded.pop(owner, None)
