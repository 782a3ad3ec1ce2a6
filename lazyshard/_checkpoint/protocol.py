"""Lets torch.distributed.checkpoint save and load each rank's own elements, with no gather."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from lazyshard import _native, _torch_internals
from lazyshard._checkpoint.boxes import Box, boxes_of, has_boxes
from lazyshard._scopes import overwriting, scope_over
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


def _chunk_list(tensor: torch.Tensor) -> list[Any]:
    from torch.distributed.checkpoint import ChunkStorageMetadata

    return [ChunkStorageMetadata(torch.Size(at), data.shape) for at, data in _boxes(tensor)]


def _write_items(tensor: torch.Tensor, fqn: str, _: Any) -> list[Any]:
    from torch.distributed.checkpoint import metadata, planner

    properties = metadata.TensorProperties(dtype=tensor.dtype)
    return [
        planner.WriteItem(
            index=metadata.MetadataIndex(fqn, chunk.offsets),
            type=planner.WriteItemType.SHARD,
            tensor_data=planner.TensorWriteData(chunk, properties, tensor.shape),
        )
        for chunk in _chunk_list(tensor)
    ]


def _box_at(tensor: torch.Tensor, index: Any) -> torch.Tensor:
    return next(data for at, data in _boxes(tensor) if at == tuple(index.offset))


for _cls in ShardedTensor, Parts:
    _cls.__create_chunk_list__ = _chunk_list  # type: ignore[union-attr]
    _cls.__create_write_items__ = _write_items  # type: ignore[union-attr]
    _cls.__get_tensor_shard__ = _box_at  # type: ignore[union-attr]


class _Snapshot:
    """Host copies of a rank's boxes, for `async_save`. Being no tensor, it passes the stagers."""

    def __init__(self, tensor: torch.Tensor) -> None:
        boxes = [Box(at, data.to("cpu", copy=True)) for at, data in boxes_of(tensor)]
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
    taking_part = set(ranks)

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


@contextlib.contextmanager
def _loading(state: dict[str, Any]) -> Iterator[None]:
    sharded: list[torch.Tensor] = []
    _map_leaves(state, lambda value: sharded.append(value) if has_boxes(value) else None)
    plainly_typed = [tensor for tensor in sharded if type(tensor) is torch.Tensor]
    for tensor in plainly_typed:  # Optimizer state.
        tensor.__class__ = ShardedTensor
    try:
        with overwriting(sharded):
            yield
    finally:
        for tensor in plainly_typed:
            tensor.__class__ = torch.Tensor


def install() -> None:
    _torch_internals.before_dcp_saves(_prepare_to_save)
    _torch_internals.around_dcp_loads(_loading)
    _torch_internals.around_dummy_steps(scope_over)
