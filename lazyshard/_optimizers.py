"""Runs the body of `optimizer.step()` as a collective scope."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from lazyshard import _compiled_steps, _native, _signals, _torch_internals
from lazyshard._parameter_groups import parameters_of
from lazyshard._scopes import closing_with
from lazyshard._tensor import ShardedTensor
from lazyshard._torch_internals import PARAMETER_MARK


def _has_sharded(optimizer: torch.optim.Optimizer) -> bool:
    groups = optimizer.param_groups
    return any(isinstance(p, ShardedTensor) for group in groups for p in group["params"])


def _enter_step(optimizer: torch.optim.Optimizer) -> None:
    parameters = parameters_of(optimizer)
    states, owners = [], []
    for index, parameter in enumerate(parameters):
        state = optimizer.state.get(parameter)
        for value in state.values() if isinstance(state, dict) else ():
            if isinstance(value, torch.Tensor):
                states.append(value)
                owners.append(index)
    _native.call("_enter_step", parameters, states, owners)


def _outside_scope(closure: Any) -> Any:
    """A closure runs the model on this rank's own data."""
    if not callable(closure):
        return closure

    def run(*args: Any, **kwargs: Any) -> Any:
        _native.call("_suspend_scopes")
        with closing_with("_resume_scopes"), _signals.deferring(False):
            return closure(*args, **kwargs)

    return functools.wraps(closure)(run)


def _step(
    body: Callable[..., Any], optimizer: torch.optim.Optimizer, args: Any, kwargs: Any
) -> Any:
    if "closure" in kwargs:
        kwargs["closure"] = _outside_scope(kwargs["closure"])
    elif args:
        args = (_outside_scope(args[0]), *args[1:])
    with _signals.deferring() if _has_sharded(optimizer) else contextlib.nullcontext():
        _enter_step(optimizer)
        with closing_with("leave_collective"):
            return body(optimizer, *args, **kwargs)


def _step_under_compile(
    body: Callable[..., Any], optimizer: torch.optim.Optimizer, args: Any, kwargs: Any
) -> Any:
    """The compiler skips this frame, and meets `body` with this rank's shards for operands."""
    if not _compiled_steps.has_sharded(optimizer):
        return body(optimizer, *args, **kwargs)
    if args or kwargs.get("closure") or not _compiled_steps.is_ready(optimizer):
        return _step_eagerly(body, optimizer, args, kwargs)
    stack, twin = _enter_on_own_shards(optimizer)
    try:
        result = body(twin)
    except BaseException as error:
        _leave(stack, error)
        raise
    _leave(stack, None)
    return result


@_torch_internals.uncompiled
def _enter_on_own_shards(
    optimizer: torch.optim.Optimizer,
) -> tuple[contextlib.ExitStack, torch.optim.Optimizer]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(_signals.deferring())
        _enter_step(optimizer)
        stack.enter_context(closing_with("leave_collective"))
        twin = stack.enter_context(_compiled_steps.on_own_shards(optimizer))
        return stack.pop_all(), twin


@_torch_internals.uncompiled
def _leave(stack: contextlib.ExitStack, error: BaseException | None) -> None:
    stack.__exit__(None if error is None else type(error), error, None)


_step_eagerly = _torch_internals.uncompiled(_step)
_step_under_compile = _torch_internals.uncompiled(_step_under_compile, recursive=False)


def in_scope(body: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(body)
    def step(optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            groups = optimizer.param_groups
            if not any(hasattr(p, PARAMETER_MARK) for group in groups for p in group["params"]):
                return body(optimizer, *args, **kwargs)
        elif not _torch_internals.compiler_is_watching():
            return _step(body, optimizer, args, kwargs)
        return _step_under_compile(body, optimizer, args, kwargs)

    _torch_internals.never_compile_alone(step)  # That would only add a graph break.
    return step
