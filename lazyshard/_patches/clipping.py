"""Spares `clip_grad_norm_` the check that its factor is the same on every rank.

That check is a meeting, and on a device a wait for it too. But the factor follows from the sharded
gradients and two numbers, and the ranks compare those at their next meeting anyway.
"""

import functools
import threading
from typing import Any

import torch

from lazyshard import _native
from lazyshard._core.tensor import is_lazy
from lazyshard._patches.patch import Function

_last = threading.local()


def noting_origin(get_total_norm: Function) -> Function:
    @functools.wraps(get_total_norm)
    def total_norm(tensors: Any, norm_type: float = 2.0, *args: Any, **kwargs: Any) -> Any:
        norm = get_total_norm(tensors, norm_type, *args, **kwargs)
        if not torch.compiler.is_compiling() and isinstance(tensors, list):
            values = (
                None
                if norm.is_inference() or not any(map(is_lazy, tensors))
                else _native.hash_of_values(tensors)
            )
            _last.norm = None if values is None else (norm, norm._version, values, float(norm_type))
        return norm

    return total_norm


def vouching(clip: Function) -> Function:
    @functools.wraps(clip)
    def clip_(parameters: Any, max_norm: float, total_norm: Any, *args: Any, **kwargs: Any) -> Any:
        noted = None if torch.compiler.is_compiling() else vars(_last).pop("norm", None)
        if noted is None or noted[0] is not total_norm or noted[1] != total_norm._version:
            return clip(parameters, max_norm, total_norm, *args, **kwargs)
        try:
            _native.vouch_for_operands(hash((*noted[2:], max_norm := float(max_norm))))
            return clip(parameters, max_norm, total_norm, *args, **kwargs)
        finally:
            _native.vouch_for_operands(None)

    return clip_
