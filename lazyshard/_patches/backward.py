"""Makes each outermost `backward()` a BackwardPass, which averages the ranks' gradients."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from lazyshard import _compat, _native
from lazyshard._module import early_steps, gates, nesting, registry, wrapped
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


def _leaves_under(roots: Sequence[Any]) -> tuple[list[torch.Tensor], bool]:
    """Those of the roots that are `GradientEdge`s, which the native library cannot be given.

    The flag says whether a reentrant checkpoint may hide more.
    """
    seen = dict.fromkeys(root[0] for root in roots if isinstance(root, tuple))
    todo = list(seen)
    while todo:
        for node, _ in todo.pop().next_functions:
            if node is not None and node not in seen:
                seen[node] = None
                todo.append(node)
    leaves = [
        node.variable for node in seen if isinstance(node, torch._C._functions.AccumulateGrad)
    ]
    return leaves, any("Checkpoint" in node.name() for node in seen)


def _is_alone(roots: list[torch.Tensor], local: list[nn.Parameter], hides: bool) -> bool:
    """Whether it concerns only models that are not sharded, or are under no_sync."""
    averages, may_average, nests, has_local, others = _native.find_reach(roots, local)
    if averages:
        return False
    # The native library has yet to hear of parameters that were added since the last backward.
    averaged = [p for root, _ in registry.live() for p in root.parameters()]
    averaged += gates.parameters_of_copies()
    members = {id(p) for p in averaged if p.requires_grad} - set(map(id, local))
    if not members.isdisjoint(map(id, others)):
        return False
    has_other_model = any(isinstance(leaf, nn.Parameter) for leaf in others)
    if members and not (has_other_model or has_local) and registry.is_outdated():
        return False
    return _native.is_alone(
        may_average or bool(members), nests or hides, has_local, has_other_model
    )


def shadow() -> None:
    """A backward with no graph: this rank brings to the average only what `.grad` holds."""
    _in_pass(lambda: None, (), is_shadow=True)


def _in_pass(run: Callable[[], Any], roots: Sequence[Any], is_shadow: bool = False) -> Any:
    leaves, hides = _leaves_under(roots)
    tensors = [root for root in roots if isinstance(root, torch.Tensor)] + leaves
    is_dry_run = bool(tensors) and all(t.is_meta or _compat.is_fake(t) for t in tensors)
    # Reentrant checkpointing nests a backward, perhaps on one of autograd's own threads.
    if is_dry_run or (_running and _compat.is_inside_backward()):
        return run()
    with _one_at_a_time:
        local = unsynced_parameters()
        with wrapped.announced():
            is_alone = not is_shadow and _is_alone(tensors, local, hides)
        if not is_alone:
            if hides:  # Then no gradient is known to be complete before the end.
                del tensors[len(tensors) - len(leaves) :]
            gates.shard_copies()
            _native.regroup_native_models()
            registry.adopt_new_parameters()
        stepped = [] if is_alone else early_steps.begin(local)
        with wrapped.in_backward(local, is_alone) as check_wrappers:
            outer = _native.count_open_backwards()
            try:
                _native.begin_backward(tensors, local, stepped, is_alone, gates.is_uneven())
                with _as_in_forward():
                    result = run()
                check_wrappers()
                _native.end_backward(True)
            except BaseException:
                # Ctrl-C during either call is raised just after it has returned.
                if _native.count_open_backwards() > outer:
                    _native.end_backward(False)
                raise
        if not is_alone:
            gates.close_after_backward()
        early_steps.step(stepped)
        return result


@functools.cache  # Two modules have the one function.
def averaging(engine: Function) -> Function:
    """`autograd.grad` goes through it too, and is left alone."""

    @functools.wraps(engine)
    def run_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
        if not _compat.is_inside_backward():
            nesting.hook_all()
        if not kwargs.get("accumulate_grad"):
            return engine(roots, *args, **kwargs)
        return _in_pass(lambda: engine(roots, *args, **kwargs), roots)

    return run_backward
