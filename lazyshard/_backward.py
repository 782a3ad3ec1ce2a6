"""Makes each outermost `backward()` a round, in which the ranks average their gradients."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lazyshard import _native, _registry, _torch_internals
from lazyshard._scopes import closing_with

_one_at_a_time = threading.RLock()
_in_round = False


def as_round(run: Callable[[], Any], roots: Sequence[Any]) -> Any:
    global _in_round
    tensors = [root for root in roots if isinstance(root, torch.Tensor)]
    is_dry_run = bool(tensors) and all(t.is_meta or _torch_internals.is_fake(t) for t in tensors)
    # Reentrant checkpointing nests a backward, perhaps on one of autograd's own threads.
    if is_dry_run or (_in_round and _torch_internals.is_inside_backward()):
        return run()
    with _one_at_a_time:
        _registry.adopt_new_parameters()
        _native.call("_begin_backward", tensors)
        with closing_with("_end_backward"):
            _in_round = True
            try:
                return run()
            finally:
                _in_round = False
