"""Refuses the pipeline schedules whose gradients would go unaveraged."""

import functools
from collections.abc import Iterable
from typing import Any

from torch import nn

from lazyshard import _native
from lazyshard._core import groups
from lazyshard._core.tensor import is_sharded
from lazyshard._patches.patch import Function


def _refuse(schedule: str, stages: Iterable[nn.Module]) -> None:
    for stage in stages:
        for name, p in stage.named_parameters():
            if p.requires_grad and is_sharded(p) and _native.count_ranks(p) > 1:
                raise RuntimeError(
                    f"lazyshard: on rank {groups.global_rank()}, {schedule} would compute the "
                    f"gradient of '{name}' outside backward(), where it is not averaged. Use a "
                    "schedule with whole backwards, such as ScheduleInterleaved1F1B."
                )


def refusing_split_backwards(step: Function) -> Function:
    """Those compute the weights' gradients apart from the inputs'."""

    @functools.wraps(step)
    def check_then_step(self: Any, *args: Any, **kwargs: Any) -> Any:
        from torch.distributed.pipelining.schedules import BACKWARD_WEIGHT

        orders = getattr(self, "pipeline_order_with_comms", None) or self.pipeline_order
        kinds = {a.computation_type for order in orders.values() for a in order if a}
        if self._has_backward and BACKWARD_WEIGHT in kinds:
            _refuse(type(self).__name__, [stage.submod for stage in self._stages])
        return step(self, *args, **kwargs)

    return check_then_step
