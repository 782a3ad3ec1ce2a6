"""Lets torch.distributed.checkpoint save and load each rank's own elements, with no gather."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from lazyshard import _native, _torch_internals
from lazyshard._checkpoint.agreement import check_same_values, identity_of_file
from lazyshard._checkpoint.boxes import Box, boxes_of, has_boxes, loading
from lazyshard._scopes import scope_over
from lazyshard._tensor import ShardedTensor, full_tensor, is_sharded


class Parts(torch.Tensor):
    """Some boxes of a tensor, behind a tensor that has its shape and no data."""

    __torch_function__ = _torch_internals.no_torch_function  # type: ignore[assignment]
    boxes: list[Box]


def as_parts(shape: torch.Size, dtype: torch.dtype, boxes: list[Box]) -> Parts:
    parts = torch.empty((), dtype=dtype, device="cpu").expand(shape).as_subclass(Parts)
    parts.boxes = boxes
    return parts


def _boxes(tensor: torch.Tensor) -> list[Box]:
    return tensor.boxes if isinstance(tensor, Parts) else boxes_of(tensor)


def chunk_list(tensor: torch.Tensor) -> list[Any]:
    from torch.distributed.checkpoint import ChunkStorageMetadata

    return [ChunkStorageMetadata(torch.Size(box.offsets), box.data.shape) for box in _boxes(tensor)]


def _write_items(tensor: torch.Tensor, fqn: str, _: Any) -> list[Any]:
    from torch.distributed.checkpoint import metadata, planner

    properties = metadata.TensorProperties(dtype=tensor.dtype)
    return [
        planner.WriteItem(
            index=metadata.MetadataIndex(fqn, chunk.offsets),
            type=planner.WriteItemType.SHARD,
            tensor_data=planner.TensorWriteData(chunk, properties, tensor.shape),
        )
        for chunk in chunk_list(tensor)
    ]


def _box_at(tensor: torch.Tensor, index: Any) -> torch.Tensor:
    return next(box for box in _boxes(tensor) if box.offsets == tuple(index.offset)).to_write()


for _cls in ShardedTensor, Parts:
    _cls.__create_chunk_list__ = chunk_list  # type: ignore[union-attr]
    _cls.__create_write_items__ = _write_items  # type: ignore[union-attr]
    _cls.__get_tensor_shard__ = _box_at  # type: ignore[union-attr]


class _Snapshot:
    """Host copies of a rank's boxes, for `async_save`. Being no tensor, it passes the stagers."""

    def __init__(self, tensor: torch.Tensor) -> None:
        boxes = [Box(box.offsets, box.data.to("cpu", copy=True)) for box in boxes_of(tensor)]
        self.arguments = tensor.shape, tensor.dtype, boxes

    def __deepcopy__(self, memo: Any) -> "_Snapshot":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return as_parts, self.arguments  # For a saver in another process.


def _map_leaves(value: Any, convert: Callable[[Any], Any]) -> Any:
    """Over the containers that DCP looks into."""
    if isinstance(value, list):
        return [_map_leaves(item, convert) for item in value]
    if isinstance(value, Mapping):
        converted = {key: _map_leaves(item, convert) for key, item in value.items()}
        if isinstance(value, dict):
            (result := copy.copy(value)).update(converted)
            return result
        return converted
    return convert(value)


def _prepare_to_save(state: dict[str, Any], ranks: list[int], is_async: bool) -> dict[str, Any]:
    taking_part, sharded = set(ranks), []
    _map_leaves(state, lambda value: sharded.append(value) if is_sharded(value) else None)
    _native.call("_verify", sharded)  # Or parts that do not belong together would be saved.

    def prepare(value: Any) -> Any:
        if isinstance(value, _Snapshot):
            return as_parts(*value.arguments)
        if not is_sharded(value):
            return value
        if has_boxes(value) and taking_part.issuperset(_native.call("_row_of", value)):
            return (
                _Snapshot(value)
                if is_async
                else as_parts(value.shape, value.dtype, boxes_of(value))
            )
        # Some owners are not saving, so this rank reads it whole.
        return full_tensor(value) if is_async else value.data

    prepared: dict[str, Any] = _map_leaves(state, prepare)
    return prepared


def _whole_values(run: Callable[..., None], state: dict[str, Any]) -> Iterator[torch.Tensor]:
    """What the checkpoint has for each sharded tensor."""
    wholes = []

    def stand_in(value: Any) -> Any:
        if has_boxes(value):
            wholes.append(torch.zeros(value.shape, dtype=value.dtype, device="cpu"))
            return wholes[-1]
        return value.clone() if isinstance(value, torch.Tensor) else value

    run(_map_leaves(state, stand_in))
    yield from wholes


def _identity(reader: Any) -> str:
    """Ranks for which it is equal read the same values. Not every reader can tell."""
    with contextlib.suppress(Exception):  # The load itself reports errors.
        if save_id := reader.read_metadata().storage_meta.save_id:
            return f"save {save_id}"
    with contextlib.suppress(Exception):
        return "files " + " ".join(map(identity_of_file, sorted(Path(reader.path).iterdir())))
    return f"{type(reader).__name__} at {getattr(reader, 'path', '')!r}"


def _load(run: Callable[..., None], state: dict[str, Any], reader: Any) -> None:
    sharded: list[torch.Tensor] = []
    _map_leaves(state, lambda value: sharded.append(value) if has_boxes(value) else None)
    if not sharded:
        return run(state)
    check_same_values(sharded, _identity(reader), lambda: _whole_values(run, state))
    plainly_typed = [tensor for tensor in sharded if type(tensor) is torch.Tensor]
    for tensor in plainly_typed:  # Optimizer state.
        tensor.__class__ = ShardedTensor
    try:
        with loading(sharded):
            run(state)
    finally:
        for tensor in plainly_typed:
            tensor.__class__ = torch.Tensor


def install() -> None:
    _torch_internals.before_dcp_saves(_prepare_to_save)
    _torch_internals.around_dcp_loads(_load)
    _torch_internals.around_dummy_steps(scope_over)
