"""Buffers, and the few parameters that stay whole: moved, cast, and noticed if never filled."""

from collections.abc import Iterable

import torch
from torch import nn

from lazyshard import _compat, _native
from lazyshard._core import groups

Named = dict[str, torch.Tensor]

_BLANK = 0xFF  # In every byte. It is a NaN in every floating-point dtype.


def must_stay_whole(module: nn.Module) -> bool:
    """These need sparse gradients, or write their weight in forward with rank-local indices."""
    return isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and (
        module.sparse or module.max_norm is not None
    )


def _blank_like(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    size = tensor.numel() * dtype.itemsize
    return (
        torch.full((size,), _BLANK, dtype=torch.uint8, device="cpu").view(dtype).view(tensor.shape)
    )


def _is_blank(tensor: torch.Tensor) -> bool:
    with _compat.Unobserved():
        values = tensor.detach().reshape(-1)
        blank = values.isnan() if values.is_floating_point() else values.view(torch.uint8) == _BLANK
        return tensor.numel() > 0 and bool(blank.all())


def _is_ordinary(buffer: torch.Tensor) -> bool:
    return type(buffer) is torch.Tensor and buffer.layout == torch.strided


class WholeTensors:
    """What `shard` is to give rank 0's values. The model stays as it is until `settle`."""

    def __init__(
        self,
        replicas: Named,
        buffers: Named,
        device: torch.device | None,
        buffer_dtype: torch.dtype | None,
    ) -> None:
        self._device, self._buffer_dtype = device, buffer_dtype
        self._originals = buffers
        self._from_meta = {n: t for n, t in (replicas | buffers).items() if t.is_meta and device}
        self.replicas = replicas
        self.buffers = {
            name: _blank_like(buffer, buffer.dtype) if buffer.is_meta else buffer
            for name, buffer in buffers.items()
            if _is_ordinary(buffer) and (device is not None or not buffer.is_meta)
        }
        for name, replica in replicas.items():  # The native library knows these by identity.
            if name in self._from_meta:
                _native.rebind(replica, _blank_like(replica, replica.dtype))

    @torch.no_grad()
    def settle(self, root: nn.Module) -> Named:
        """Moves and casts them, and returns those that no rank had values for."""
        for replica in self.replicas.values() if self._device else ():
            _native.rebind(replica, replica.to(self._device))
        for name, buffer in self._originals.items():
            dtype = self._buffer_dtype if buffer.is_floating_point() else None
            value = self.buffers.get(name, buffer).to(device=self._device, dtype=dtype)
            if value is not buffer and _is_ordinary(buffer):
                _native.rebind(buffer, value)  # In place, so that shared ones stay shared.
            elif value is not buffer:
                owner, _, attribute = name.rpartition(".")
                setattr(root.get_submodule(owner), attribute, value)
        return {name: tensor for name, tensor in self._from_meta.items() if _is_blank(tensor)}


class Blanks:
    """The whole tensors of one model that came from the meta device and have no values yet."""

    def __init__(self, tensors: Named | None = None) -> None:
        self.pending = {
            name: (tensor, _compat.version_of(tensor)) for name, tensor in (tensors or {}).items()
        }

    def check_among(self, tensors: Iterable[object]) -> None:
        """Raises if one of `tensors` still has none."""
        if not self.pending:
            return
        own = {
            _compat.storage_id(t)
            for t in tensors
            if isinstance(t, torch.Tensor) and t.layout == torch.strided
        }
        for name, (tensor, version) in list(self.pending.items()):
            if _compat.version_of(tensor) != version or not _is_blank(tensor):
                self.pending.pop(name, None)
        if names := [
            f"'{name}'" for name, (t, _) in self.pending.items() if _compat.storage_id(t) in own
        ]:
            raise RuntimeError(
                f"lazyshard: on rank {groups.global_rank()}, {', '.join(names)} came from the meta "
                "device and has never been filled. A checkpoint holds no non-persistent buffers: "
                "fill or assign them, or build them outside the meta device."
            )
