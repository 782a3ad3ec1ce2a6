"""Makes each outermost `backward()` a BackwardPass, which averages the ranks' gradients."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from lazyshard import _compat, _native
from lazyshard._module import early_steps, registry
from lazyshard._module.no_sync import unsynced_parameters
from lazyshard._patches.patch import Function

_one_at_a_time = threading.RLock()
_running = False


def is_running() -> bool:
    return _running


@contextlib.contextmanager
def _as_in_forward() -> Iterator[None]:
    """Checkpointed code runs again during the backward, and must see the same casts."""
    global _running
    with contextlib.ExitStack() as stack:
        for root, sharding in registry.live():
            if casts := sharding.policy.casts:
                stack.enter_context(casts.lent(root, to_backward=True))
        _running = True
        try:
            yield
        finally:
            _running = False


def _in_pass(run: Callable[[], Any], roots: Sequence[Any]) -> Any:
    tensors = [root for root in roots if isinstance(root, torch.Tensor)]
    is_dry_run = bool(tensors) and all(t.is_meta or _compat.is_fake(t) for t in tensors)
    # Reentrant checkpointing nests a backward, perhaps on one of autograd's own threads.
    if is_dry_run or (_running and _compat.is_inside_backward()):
        return run()
    with _one_at_a_time:
        _native.regroup_native_models()  # First, since it refuses to run in summon_full_params.
        registry.adopt_new_parameters()
        local = unsynced_parameters()
        stepped = early_steps.begin(local)
        outer = _native.count_open_backwards()
        try:
            _native.begin_backward(tensors, local, stepped)
            with _as_in_forward():
                result = run()
            _native.end_backward(True)
        except BaseException:
            # Ctrl-C during either call is raised just after it has returned.
            if _native.count_open_backwards() > outer:
                _native.end_backward(False)
            raise
        early_steps.step(stepped)
        return result


@functools.cache  # Two modules have the one function.
def averaging(engine: Function) -> Function:
    """`autograd.grad` goes through it too, and is left alone."""

    @functools.wraps(engine)
    def run_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("accumulate_grad"):
            return engine(roots, *args, **kwargs)
        return _in_pass(lambda: engine(roots, *args, **kwargs), roots)

    return run_backward
