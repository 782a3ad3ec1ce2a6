"""`step_in_backward`."""

import weakref
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import nn

from lazyshard._core.wrappers import holds_shards
from lazyshard._module import options

Optimizer = TypeVar("Optimizer", bound=torch.optim.Optimizer)


class _Stepper:
    """Steps one optimizer a few parameters at a time."""

    def __init__(self, module: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self.module = weakref.ref(module, _drop_orphans)
        self.optimizer = optimizer
        self._settings: list[dict[str, Any]] = []

    def begin(self, module: nn.Module) -> list[torch.Tensor]:
        groups = self.optimizer.param_groups
        known = {id(p) for group in groups for p in group["params"]}
        groups[0]["params"] += [p for p in module.parameters() if id(p) not in known]
        # Some optimizers count their steps in the group, so each part starts from the same.
        self._settings = [dict(group) for group in groups]
        return [p for group in groups for p in group["params"]]

    def step(self, ready: set[int]) -> None:
        groups = self.optimizer.param_groups
        parts = [
            settings | {"params": [p for p in settings["params"] if id(p) in ready]}
            for settings in self._settings
        ]
        if not any(part["params"] for part in parts):
            return
        self.optimizer.param_groups = parts
        try:
            self.optimizer.step()
        finally:
            self.optimizer.param_groups = groups
        for group, part in zip(groups, parts):
            for parameter in part.pop("params"):
                parameter.grad = None
            group.update(part)


_steppers: list[_Stepper] = []  # Oldest first: all ranks share that order.


def _drop_orphans(_: object) -> None:
    _steppers[:] = [stepper for stepper in _steppers if stepper.module() is not None]


def step_in_backward(
    module: nn.Module, optimizer_class: type[Optimizer], **optimizer_kwargs: Any
) -> Optimizer:
    """Makes each `backward()` step the sharded `module`, and free the gradients as it goes.

    It returns the optimizer, for schedulers and checkpoints; there is no need to call its `step` or
    `zero_grad`. Since the gradients are never all there, they cannot be clipped by their norm.
    """
    options.check_module("step_in_backward", module)
    own = set(map(id, module.parameters()))
    if not any(map(holds_shards, module.parameters())):
        raise ValueError("lazyshard: call lazyshard.shard on the model before step_in_backward.")
    if optimizer_class is torch.optim.LBFGS:
        raise ValueError("lazyshard: LBFGS needs all gradients at once. Step it after backward().")
    for stepper in list(_steppers):
        other = stepper.module()
        if other is not module and other is not None and own & set(map(id, other.parameters())):
            raise ValueError(
                "lazyshard: step_in_backward already steps some of these parameters, through "
                f"a {type(other).__name__}. Give each parameter one optimizer."
            )
    optimizer = optimizer_class(module.parameters(), **optimizer_kwargs)
    _steppers[:] = [stepper for stepper in _steppers if stepper.module() is not module]
    _steppers.append(_Stepper(module, optimizer))
    return optimizer


def begin(unsynced: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """The parameters that this backward is to step."""
    skipped = set(map(id, unsynced))
    stepped = []
    for stepper in list(_steppers):
        module = stepper.module()
        if module is not None and any(map(holds_shards, module.parameters())):
            stepped += [p for p in stepper.begin(module) if id(p) not in skipped]
    return stepped


def step(parameters: list[torch.Tensor]) -> None:
    """Steps those that have a gradient, and frees it."""
    if ready := {id(p) for p in parameters if p.grad is not None}:
        for stepper in list(_steppers):
            stepper.step(ready)
