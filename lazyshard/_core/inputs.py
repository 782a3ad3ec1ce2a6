"""`to_device`."""

import functools
from typing import TypeVar

import torch

from lazyshard import _compat
from lazyshard._core import nested

T = TypeVar("T")


@functools.cache
def _copy_stream(device: torch.device) -> torch.Stream:
    return torch.Stream(device)


def _upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """The copy does not wait for what the training stream still has to do."""
    with _copy_stream(device) as side:
        moved = tensor.to(device)
    current = torch.accelerator.current_stream(device)
    current.wait_stream(side)
    with _compat.Unobserved():
        moved.record_stream(current)
    return moved


def to_device(inputs: T, device: torch.device | str | int) -> T:
    """Moves the tensors in `inputs`, from the host to an accelerator on a side stream.

    Lists, tuples, sets, mappings, named tuples and dataclasses keep their type, and a
    `PackedSequence` keeps its `batch_sizes` on the CPU. Anything else is passed on as it is.
    """
    target = torch.device(device)

    def move(tensor: torch.Tensor) -> torch.Tensor:
        is_upload = target.type not in ("cpu", "meta") and tensor.is_cpu
        if not is_upload or tensor.layout != torch.strided or _compat.is_tracing():
            return tensor.to(target)
        index = torch.accelerator.current_device_index() if target.index is None else target.index
        return _upload(tensor, torch.device(target.type, index))

    moved: T = nested.map_each_once(inputs, move)
    return moved
