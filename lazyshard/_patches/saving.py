"""Lets `torch.save` take sharded tensors by way of the host. It holds them all until the end.

The file is the usual one: each storage is tagged with its tensor's device.
"""

import functools
import threading
from typing import Any

import torch

from lazyshard import _compat
from lazyshard._patches.patch import Function


class _Thread(threading.local):
    copies: dict[int, tuple[str, torch.Tensor]] | None = None  # By storage, while a save runs.


_thread = _Thread()


def staged(whole: torch.Tensor) -> torch.Tensor:
    """What to pickle for a whole copy of a sharded tensor."""
    if _thread.copies is None or whole.is_cpu:
        return whole
    host = whole.cpu()
    _thread.copies[_compat.storage_id(host)] = str(whole.device), host
    return host


def _tag_of(storage: Any) -> str | None:
    return (_thread.copies or {}).get(storage._cdata, (None,))[0]


def staging_on_host(save: Function) -> Function:
    torch.serialization.register_package(-7, _tag_of, lambda storage, location: None)

    @functools.wraps(save)
    def save_from_host(*args: Any, **kwargs: Any) -> Any:
        outer, _thread.copies = _thread.copies, {}
        try:
            return save(*args, **kwargs)
        finally:
            _thread.copies = outer

    return save_from_host
