"""Runs the body of `optimizer.step()` as a collective scope."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from lazyshard import _native
from lazyshard._scopes import closing_with


def _enter_step(optimizer: torch.optim.Optimizer) -> None:
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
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
        with closing_with("_resume_scopes"):
            return closure(*args, **kwargs)

    return functools.wraps(closure)(run)


def in_scope(body: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(body)
    def step(optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return body(optimizer, *args, **kwargs)
        if "closure" in kwargs:
            kwargs["closure"] = _outside_scope(kwargs["closure"])
        elif args:
            args = (_outside_scope(args[0]), *args[1:])
        _enter_step(optimizer)
        with closing_with("leave_collective"):
            return body(optimizer, *args, **kwargs)

    return step
