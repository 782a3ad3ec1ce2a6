"""Shards the state of torchao's low-bit optimizers as it is made."""

import functools
from typing import Any

import torch

from lazyshard._module.quantized import shard_packed_state
from lazyshard._patches.patch import Function


def sharding_at_once(new_buffer: Function) -> Function:
    """torchao makes its state from a shape alone, so the first step would hold all of it."""

    @functools.wraps(new_buffer)
    def new_sharded_buffer(self: Any, p: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        state = new_buffer(self, p, *args, **kwargs)
        shard_packed_state(p, {"": state})
        return state

    return new_sharded_buffer
