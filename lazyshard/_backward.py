"""Makes each outermost `backward()` a round, in which the ranks average their gradients."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from lazyshard import _early_steps, _native, _options, _registry, _summon, _torch_internals

_one_at_a_time = threading.RLock()
_in_round = False
_unsynced: list[nn.Module] = []


@contextlib.contextmanager
def no_sync(module: nn.Module) -> Iterator[None]:
    """Inside, `backward()` reduces nothing of `module`: each rank adds to a whole gradient.

    The next `backward()` outside averages the sum. That saves traffic and costs the memory of the
    whole gradients; accumulating without it keeps them sharded. Every rank must do the same.
    """
    _options.check_module("no_sync", module)
    _unsynced.append(module)
    try:
        yield
    finally:
        del _unsynced[[other is module for other in _unsynced].index(True)]


def is_in_round() -> bool:
    return _in_round


@contextlib.contextmanager
def _as_in_forward() -> Iterator[None]:
    """Checkpointed code runs again during the backward, and must see the same casts."""
    global _in_round
    with contextlib.ExitStack() as stack:
        for root, sharding in _registry.live():
            if casts := sharding.policy.casts:
                stack.enter_context(casts.lent(root, to_backward=True))
        _in_round = True
        try:
            yield
        finally:
            _in_round = False


def as_round(run: Callable[[], Any], roots: Sequence[Any]) -> Any:
    tensors = [root for root in roots if isinstance(root, torch.Tensor)]
    is_dry_run = bool(tensors) and all(t.is_meta or _torch_internals.is_fake(t) for t in tensors)
    # Reentrant checkpointing nests a backward, perhaps on one of autograd's own threads.
    if is_dry_run or (_in_round and _torch_internals.is_inside_backward()):
        return run()
    with _one_at_a_time:
        _summon.check_nothing_summoned()
        _registry.adopt_new_parameters()
        local = [parameter for module in _unsynced for parameter in module.parameters()]
        stepped = _early_steps.begin(local)
        outer = _native.call("_count_open_rounds")
        try:
            _native.call("_begin_backward", tensors, local, stepped)
            with _as_in_forward():
                result = run()
            _native.call("_end_backward", True)
        except BaseException:
            # Ctrl-C during either call is raised just after it has returned.
            if _native.call("_count_open_rounds") > outer:
                _native.call("_end_backward", False)
            raise
        _early_steps.step(stepped)
        return result
