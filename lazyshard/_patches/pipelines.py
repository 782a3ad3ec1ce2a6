"""Averages the gradients of a pipeline's sharded stages once, at the end of the schedule's step.

Until then they are whole, as FSDP's are. The zero-bubble schedules need that: they compute the
weights' gradients with `autograd.grad`, and add them to `.grad` by hand.
"""

import contextlib
import functools
from typing import Any

from torch import nn

from lazyshard import _native
from lazyshard._core import wrappers
from lazyshard._module import gates
from lazyshard._module.no_sync import no_sync, unsynced_parameters
from lazyshard._patches import backward
from lazyshard._patches.patch import Function


def _trained(module: nn.Module) -> list[nn.Parameter]:
    return [p for p in module.parameters() if p.requires_grad and wrappers.holds_shards(p)]


def averaging_once(step: Function) -> Function:
    @functools.wraps(step)
    def step_then_average(self: Any, *args: Any, **kwargs: Any) -> Any:
        stages = self._stages if hasattr(self, "_stages") else [self._stage]
        modules = [stage.submod for stage in stages if _trained(stage.submod)]
        if not (self._has_backward and modules):
            return step(self, *args, **kwargs)
        parameters = [p for module in modules for p in _trained(module)]
        with contextlib.ExitStack() as stack:
            for module in modules:
                stack.enter_context(no_sync(module))
            with wrappers.gradients_on_carriers(parameters):
                _native.keep_gradients_local(list(map(wrappers.carrier_of, parameters)))
            result = step(self, *args, **kwargs)
        if set(map(id, parameters)) - set(map(id, unsynced_parameters())):
            backward.shadow()
        for module in modules:
            gates.close_inside(module)
        return result

    return step_then_average
