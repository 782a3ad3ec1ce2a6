"""The methods by which torch.distributed.checkpoint finds each rank's own elements."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from lazyshard import _compat
from lazyshard._checkpoint.boxes import Box, boxes_of
from lazyshard._core.tensor import ShardedTensor


class Parts(torch.Tensor):
    """Some boxes of a tensor, behind a tensor that has its shape and no data."""

    __torch_function__ = _compat.no_torch_function  # type: ignore[assignment]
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


_METHODS: dict[str, Any] = {
    "__create_chunk_list__": chunk_list,
    "__create_write_items__": _write_items,
    "__get_tensor_shard__": _box_at,
}
for _name, _method in _METHODS.items():
    setattr(ShardedTensor, _name, _method)
    setattr(Parts, _name, _method)


@contextlib.contextmanager
def lending_methods(tensors: list[torch.Tensor]) -> Iterator[None]:
    """To optimizer state and DTensors, whose classes have none or have their own."""
    try:
        for tensor in tensors:
            vars(tensor).update({k: functools.partial(f, tensor) for k, f in _METHODS.items()})
        yield
    finally:
        for tensor in tensors:
            for name in _METHODS:
                vars(tensor).pop(name, None)
