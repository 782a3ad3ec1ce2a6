"""This rank's part of a checkpoint: the values at one moment, and their way into DCP's files."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.default_planner import (
    create_default_global_save_plan,
    create_default_local_save_plan,
)

from lazyshard import _compat, _native
from lazyshard._checkpoint import pickles
from lazyshard._checkpoint.agreement import Ranks
from lazyshard._checkpoint.boxes import Box, boxes_of, has_boxes
from lazyshard._checkpoint.dcp_folder import ABSENT, PER_RANK, WORLD
from lazyshard._checkpoint.placements import is_first_copy
from lazyshard._checkpoint.progress import Advance
from lazyshard._checkpoint.protocol import Parts, as_parts
from lazyshard._core.tensor import full_tensor, is_sharded
from lazyshard._core.wrappers import peeled, rebuilt


def _flattened(state: dict[str, Any]) -> tuple[dict[str, Any], dict[str, tuple[Any, ...]]]:
    """Each value, and its path, under DCP's key for it."""
    planner = dcp.DefaultSavePlanner(flatten_sharded_tensors=False)
    planner.set_up_planner(state)
    return dict(planner.state_dict), dict(planner.mappings)


def _copy_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True)


@functools.lru_cache
def _blank(shape: torch.Size) -> torch.Tensor:
    return torch.empty((), device="cpu").expand(shape)


class _Leased:
    """The boxes of a sharded tensor. See Note [Leases] in the native library."""

    def __init__(self, sharded: torch.Tensor, boxes: list[Box]) -> None:
        self._places = {
            box.offsets: (box.data.shape, box.data.stride(), box.data.storage_offset())
            for box in boxes
        }
        self._number = _native.open_lease(sharded)
        self._elements: torch.Tensor | None = None

    def take(self, offsets: tuple[int, ...]) -> torch.Tensor:
        elements = _native.take_lease(self._number) if self._elements is None else self._elements
        box = elements.as_strided(*self._places.pop(offsets))
        self._elements = elements if self._places else None
        return box if box.numel() == elements.numel() else box.clone()

    def end(self) -> None:
        _native.end_lease(self._number)


class _Planner(dcp.DefaultSavePlanner):
    def __init__(self, resolve: Callable[[Any], Any]) -> None:
        super().__init__()
        self._resolve = resolve

    def resolve_data(self, write_item: Any) -> Any:
        return self._resolve(write_item)


class Snapshot:
    """Making one waits for no other rank. Unless it `is_lasting`, plain tensors are not copied."""

    def __init__(self, state: dict[str, Any], ranks: Ranks, is_lasting: bool) -> None:
        self._ranks, self._is_lasting = ranks, is_lasting
        self._leased: dict[str, _Leased] = {}
        self._parts: dict[str, Parts] = {}
        self._whole: dict[str, Any] = {}  # Tensors and pickles that no other rank has a part of.
        self._digests: dict[str, str] = {}
        self._values, self._paths = _flattened(state)

    def take(self, has_extra: bool) -> None:
        for key, value in self._values.items():
            if isinstance(value, torch.Tensor) and (value := self._split(key, value)) is None:
                continue
            value = value.value if isinstance(value, pickles.Opaque) else value
            is_tensor = isinstance(self._values[key], torch.Tensor)
            self._whole[key] = value if is_tensor else pickles.write_value(key, value, has_extra)
            if has_extra:
                self._digests[key] = pickles.digest_of(value)
        self._values.clear()

    def _split(self, key: str, value: torch.Tensor) -> torch.Tensor | None:
        """Keeps this rank's boxes of it. Returns a tensor that is to be stored whole."""
        has_shards = is_sharded(local := peeled(value))
        if has_shards and _native.is_private(local):  # The ranks have just compared it.
            raise ValueError(
                f"the ranks hold different values of {_native.name_of(local)}. Broadcast or "
                "all-reduce it first, or let each rank keep its own with torch.save"
            )
        writes = self._ranks.writes(local) if has_shards else True
        if _compat.is_dtensor(value):
            if writes is None or not has_boxes(value):
                value, writes, has_shards = rebuilt(value, full_tensor), True, False
            writes = writes and is_first_copy(value)
        elif not has_shards:
            return local
        elif writes is None or not _native.local_place(local):
            return full_tensor(local)
        boxes = boxes_of(value) if writes else []
        if value.numel() == 0:
            boxes = [Box(box.offsets, _copy_of(box.data)) for box in boxes if self._ranks.is_first]
        elif boxes and has_shards:
            self._leased[key] = _Leased(local, boxes)
            boxes = [Box(box.offsets, _blank(box.data.shape)) for box in boxes]
        else:
            boxes = [Box(box.offsets, self._kept(box.data)) for box in boxes]
        self._parts[key] = as_parts(value.shape, value.dtype, boxes)
        return None

    def _kept(self, plain: torch.Tensor) -> torch.Tensor:
        return _copy_of(plain) if self._is_lasting else plain

    def keep_own(self, has_extra: bool) -> None:
        """Collective. The first rank stores what is whole. With `extra`, each other rank also
        stores the values of its own that differ from those.
        """
        firsts = json.loads(self._ranks.first_text(json.dumps(self._digests))) if has_extra else {}
        if not self._ranks.is_first:
            whole, self._whole, rank = self._whole, {}, str(self._ranks.rank)
            for key in (key for key, own in self._digests.items() if own != firsts.get(key)):
                self._add((PER_RANK, rank, *self._paths[key]), whole[key])
            if absent := sorted(firsts.keys() - self._digests.keys()):
                self._add((ABSENT, rank), pickles.write_value(ABSENT, absent, False))
        elif has_extra:
            self._add((WORLD,), pickles.write_value(WORLD, self._ranks.world, False))
        for key, value in self._whole.items():
            self._whole[key] = self._kept(value) if isinstance(value, torch.Tensor) else value

    def _add(self, path: tuple[Any, ...], value: Any) -> None:
        key = ".".join(map(str, path))
        self._whole[key], self._paths[key] = value, path

    def write(self, folder: Path, advance: Advance) -> Any:
        """Writes DCP's data files, and returns their metadata."""
        plan = create_default_local_save_plan(self._parts | self._whole, True)
        size_of = lambda item: item.tensor_data.chunk.sizes.numel() if item.tensor_data else 0
        total, done = sum(map(size_of, plan.items)), 0
        copies: list[torch.Tensor] = []

        def resolve(item: Any) -> Any:
            nonlocal done
            while copies:  # The writer would hold each tensor until its file ends.
                copies.pop().untyped_storage().resize_(0)
            advance(done / (total + 1))
            done += size_of(item)
            data = self._data_of(item.index)
            if isinstance(data, torch.Tensor) and (
                self._is_lasting or item.index.fqn in self._leased
            ):
                copies.append(data)
            return data

        writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
        writer.set_up_storage_writer(True)
        plans, metadata = create_default_global_save_plan([writer.prepare_local_plan(plan)])
        results = writer.write_data(writer.prepare_global_plan(plans)[0], _Planner(resolve)).wait()
        metadata.planner_data = {key: self._paths[key] for key in metadata.state_dict_metadata}
        writer.finish(metadata, [results])  # Some releases complete only a copy of it.
        return dcp.FileSystemReader(folder).read_metadata()

    def _data_of(self, index: Any) -> Any:
        if index.fqn in self._whole:
            return self._whole.pop(index.fqn)
        if index.fqn in self._leased:
            return self._leased[index.fqn].take(tuple(index.offset))
        boxes = self._parts[index.fqn].boxes
        return next(box.data for box in boxes if box.offsets == tuple(index.offset))

    def close(self) -> None:
        while self._leased:
            self._leased.popitem()[1].end()
        del self._ranks  # A future that is kept is not to keep the model.
        self._parts.clear()
        self._whole.clear()
