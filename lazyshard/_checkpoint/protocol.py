"""The methods by which torch.distributed.checkpoint finds each rank's own elements."""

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


for _cls in ShardedTensor, Parts:
    _cls.__create_chunk_list__ = chunk_list  # type: ignore[union-attr]
    _cls.__create_write_items__ = _write_items  # type: ignore[union-attr]
    _cls.__get_tensor_shard__ = _box_at  # type: ignore[union-attr]
