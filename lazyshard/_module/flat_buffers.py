"""Finds parameters that are views of a larger buffer which the program still holds.

Sharding one would cut that tie, and an optimizer that steps the buffer would train nothing.
"""

import collections
import warnings
from collections.abc import Mapping

import torch
from torch import nn

from lazyshard import _compat
from lazyshard._core.tensor import is_lazy

_FIX = "To shard them, give each its own memory (`p.data = p.data.clone()`), or drop the buffer."


def _is_part_of_more(p: torch.Tensor) -> bool:
    return (
        not (nn.parameter.is_lazy(p) or p.is_meta or is_lazy(p))
        and _compat.has_own_storage(p)
        and p.untyped_storage().nbytes() > p.nbytes
    )


def find_views(
    root: nn.Module, candidates: Mapping[str, torch.Tensor], device: torch.device | None
) -> list[str]:
    """Their names. Parameters that move to `device` would lose the tie under DDP as well."""
    with _compat.Unobserved():
        views = {n: p for n, p in candidates.items() if _is_part_of_more(p)}
        views = {n: p for n, p in views.items() if device in (None, p.device)}
        own = collections.Counter(
            _compat.storage_id(p)
            for p in (root.parameters() if views else ())
            if not nn.parameter.is_lazy(p) and _compat.has_own_storage(p)
        )
        return [
            name
            for name, p in views.items()
            if _compat.count_holders(p) > own[_compat.storage_id(p)]
        ]


def warn_of(views: list[str]) -> None:
    if views:
        warnings.warn(
            f"lazyshard: {len(views)} parameters stay whole, '{views[0]}' first, since they are "
            f"views of a buffer that the program holds. {_FIX}",
            stacklevel=2,
        )
