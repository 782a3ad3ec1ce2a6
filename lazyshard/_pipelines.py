"""Refuses the pipeline schedules whose gradients would go unaveraged."""

from collections.abc import Iterable

from torch import nn

from lazyshard import _groups, _native
from lazyshard._tensor import is_sharded


def refuse_split_backward(schedule: str, stages: Iterable[nn.Module]) -> None:
    for stage in stages:
        for name, p in stage.named_parameters():
            if p.requires_grad and is_sharded(p) and _native.call("_count_ranks", p) > 1:
                raise RuntimeError(
                    f"lazyshard: on rank {_groups.job_rank()}, {schedule} would compute the "
                    f"gradient of '{name}' outside backward(), where it is not averaged. Use a "
                    "schedule with whole backwards, such as ScheduleInterleaved1F1B."
                )
