"""Has Transformers read safetensors files with little of them in memory at a time.

It maps each file until the load ends, and every page that it has touched stays resident. It also
converts a tensor's dtype in one piece, beside the original.
"""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from transformers import core_model_loading, modeling_utils

_PIECE = 1 << 18  # Elements.


class _File:
    """It is mapped anew every few pieces, so that the pages that have been read go."""

    def __init__(self, open_file: Callable[[], Any]) -> None:
        self._open, self._handle, self._read = open_file, open_file(), 0

    def read(self, name: str, index: Any) -> torch.Tensor:
        tensor: torch.Tensor = self._handle.get_slice(name)[index]
        self._read += tensor.numel()
        if self._read >= _PIECE:
            self._handle, self._read = self._open(), 0
        return tensor

    def get_slice(self, name: str) -> "_Stored":
        stored = self._handle.get_slice(name)
        return _Stored(self, name, stored.get_shape(), stored.get_dtype())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._handle, name)


class _Stored:
    def __init__(self, file: _File, name: str, shape: list[int], dtype: str) -> None:
        self._read = functools.partial(file.read, name)
        self.get_shape, self.get_dtype = (lambda: shape), (lambda: dtype)

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._read(index)


def _in_pieces(read_whole: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def read(stored: Any, device: Any = None, dtype: torch.dtype | None = None) -> torch.Tensor:
        shape = stored.get_shape() if isinstance(stored, _Stored) else []
        if dtype is None or math.prod(shape) <= _PIECE:
            return read_whole(stored, device, dtype)
        whole = torch.empty(shape, dtype=dtype, device=device)
        rows = max(1, _PIECE // math.prod(shape[1:]))
        for first in range(0, shape[0], rows):
            whole[first : first + rows] = stored[first : min(first + rows, shape[0])]
        return whole

    return read


@contextlib.contextmanager
def reading_sparingly() -> Iterator[None]:
    open_file, read_whole = modeling_utils.safe_open, core_model_loading._materialize_copy

    def open_sparingly(*args: Any, **kwargs: Any) -> Any:
        reopen = functools.partial(open_file, *args, **kwargs)
        return _File(reopen) if "device" in kwargs else reopen()  # Or it only looks at the header.

    with (
        mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),  # It would read all ahead.
        mock.patch.object(modeling_utils, "safe_open", open_sparingly),
        mock.patch.object(core_model_loading, "_materialize_copy", _in_pieces(read_whole)),
    ):
        yield
