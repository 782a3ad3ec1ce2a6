"""Runs the body of `optimizer.step()` as a collective scope."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from lazyshard import _compat, _native
from lazyshard._compat import PARAMETER_MARK
from lazyshard._core import signals, wrappers
from lazyshard._core.parameter_groups import parameters_of, settings_of, states_of
from lazyshard._core.scopes import closing_with
from lazyshard._core.tensor import ShardedTensor
from lazyshard._module.quantized import shard_packed_state
from lazyshard._patches import compiled_steps
from lazyshard._patches.patch import Function


def _has_sharded(optimizer: torch.optim.Optimizer) -> bool:
    groups = optimizer.param_groups
    return any(
        isinstance(p, ShardedTensor) or (wrappers.is_wrapper(p) and wrappers.holds_shards(p))
        for group in groups
        for p in group["params"]
    )


def _keeps_lockstep(body: Callable[..., Any]) -> bool:
    """Others may give each rank its own work. LBFGS branches on each rank's own loss."""
    module = getattr(body, "__module__", None) or ""
    return module.startswith("torch.optim.") and module != "torch.optim.lbfgs"


def _enter_step(
    body: Callable[..., Any], optimizer: torch.optim.Optimizer, has_closure: bool, is_compiled: bool
) -> bool:
    """Returns whether all ranks are in lockstep."""
    numbers, plain = settings_of(optimizer)
    numbers.append(float(is_compiled))
    with wrappers.gradients_on_carriers(parameters_of(optimizer)):
        in_lockstep, texts = _native.enter_step(
            *states_of(optimizer), numbers, plain, _keeps_lockstep(body), has_closure
        )
    for text in texts:
        warnings.warn(text, stacklevel=2)
    return in_lockstep


def _run_apart(
    body: Callable[..., Any], optimizer: torch.optim.Optimizer, args: Any, kwargs: Any
) -> Any:
    result = body(optimizer, *args, **kwargs)
    for parameter in parameters_of(optimizer):
        if isinstance(state := optimizer.state.get(parameter), dict):
            shard_packed_state(parameter, state)
    _native.note_whole_state(*states_of(optimizer))
    return result


def _outside_scope(closure: Any, optimizer: torch.optim.Optimizer) -> Any:
    """A closure runs the model on this rank's own data."""
    if not callable(closure):
        return closure

    def resume(completed: bool) -> None:
        with wrappers.gradients_on_carriers(parameters_of(optimizer)):
            _native.resume_scopes(completed)

    def run(*args: Any, **kwargs: Any) -> Any:
        _native.suspend_scopes()
        with closing_with(resume), signals.deferring(False):
            return closure(*args, **kwargs)

    return functools.wraps(closure)(run)


def _step(
    body: Callable[..., Any], optimizer: torch.optim.Optimizer, args: Any, kwargs: Any
) -> Any:
    has_closure = callable(kwargs.get("closure", args[0] if args else None))
    if "closure" in kwargs:
        kwargs["closure"] = _outside_scope(kwargs["closure"], optimizer)
    elif args:
        args = (_outside_scope(args[0], optimizer), *args[1:])
    with signals.deferring() if _has_sharded(optimizer) else contextlib.nullcontext():
        in_lockstep = _enter_step(body, optimizer, has_closure, is_compiled=False)
        with closing_with(_native.leave_collective):
            if in_lockstep:
                return body(optimizer, *args, **kwargs)
            return _run_apart(body, optimizer, args, kwargs)


def _step_under_compile(
    body: Callable[..., Any], optimizer: torch.optim.Optimizer, args: Any, kwargs: Any
) -> Any:
    """The compiler skips this frame, and meets `body` with this rank's shards for operands."""
    if not compiled_steps.has_sharded(optimizer):
        return body(optimizer, *args, **kwargs)
    if args or kwargs.get("closure") or not compiled_steps.is_ready(optimizer):
        return _step_eagerly(body, optimizer, args, kwargs)
    stack, twin = _enter_on_own_shards(body, optimizer)
    try:
        result = _run_apart_eagerly(body, optimizer, (), {}) if twin is None else body(twin)
    except BaseException as error:
        _leave(stack, error)
        raise
    _leave(stack, None)
    return result


@_compat.uncompiled
def _enter_on_own_shards(
    body: Callable[..., Any],
    optimizer: torch.optim.Optimizer,
) -> tuple[contextlib.ExitStack, torch.optim.Optimizer | None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(signals.deferring())
        in_lockstep = _enter_step(body, optimizer, has_closure=False, is_compiled=True)
        stack.enter_context(closing_with(_native.leave_collective))
        twin = stack.enter_context(compiled_steps.on_own_shards(optimizer)) if in_lockstep else None
        return stack.pop_all(), twin


@_compat.uncompiled
def _leave(stack: contextlib.ExitStack, error: BaseException | None) -> None:
    stack.__exit__(None if error is None else type(error), error, None)


_run_apart_eagerly = _compat.uncompiled(_run_apart)
_step_eagerly = _compat.uncompiled(_step)
_step_under_compile = _compat.uncompiled(_step_under_compile, recursive=False)


def _in_scope(body: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(body)
    def step(optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            groups = optimizer.param_groups
            if not any(hasattr(p, PARAMETER_MARK) for group in groups for p in group["params"]):
                return body(optimizer, *args, **kwargs)
        elif not _compat.compiler_is_watching():
            return _step(body, optimizer, args, kwargs)
        return _step_under_compile(body, optimizer, args, kwargs)

    _compat.never_compile_alone(step)  # That would only add a graph break.
    return step


def scoping_bodies(add_hooks: Function) -> Any:
    """Puts the body of every optimizer's `step` in a scope, inside its hooks. Public step hooks
    would miss an exception.

    torch passes each class's `step` through `add_hooks` when the first instance is made. Where it
    has already, schedulers may hold the result, so the body is swapped inside that.
    """
    runner_code = add_hooks(lambda: None).__code__
    body_cell = runner_code.co_freevars.index("func")
    runners, todo = set(), [torch.optim.Optimizer]
    while todo:
        step = vars(cls := todo.pop()).get("step")
        todo += cls.__subclasses__()
        while step is not None:
            if getattr(step, "__code__", None) is runner_code:
                runners.add(step)
            step = getattr(step, "__wrapped__", None)
    for runner in runners:
        cell = runner.__closure__[body_cell]
        cell.cell_contents = _in_scope(cell.cell_contents)
    return staticmethod(functools.wraps(add_hooks)(lambda func: add_hooks(_in_scope(func))))
