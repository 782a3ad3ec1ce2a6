"""`PeriodicModelAverager`."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from lazyshard import _native
from lazyshard._core import groups, wrappers
from lazyshard._core.scopes import overwriting
from lazyshard._core.tensor import is_sharded

_BUCKET_BYTES = 64 << 20


def _in_buckets(
    tensors: list[tuple[torch.Tensor, torch.device]],
) -> Iterator[tuple[list[torch.Tensor], torch.device]]:
    bucket: list[torch.Tensor] = []
    size = 0
    for index, (tensor, device) in enumerate(tensors):
        bucket.append(tensor)
        size += tensor.nbytes
        following = tensors[index + 1] if index + 1 < len(tensors) else None
        alike = following and (following[0].dtype, following[1]) == (tensor.dtype, device)
        if size >= _BUCKET_BYTES or not alike:
            yield bucket, device
            bucket, size = [], 0


def _average(tensors: list[tuple[torch.Tensor, torch.device]], group: dist.ProcessGroup) -> None:
    """Each tensor travels by way of its device, which an offloaded shard is not on."""
    for bucket, device in _in_buckets(tensors):
        flat = torch.cat([tensor.reshape(-1) for tensor in bucket]).to(device).div_(group.size())
        dist.all_reduce(flat, group=group)
        for tensor, mean in zip(bucket, flat.split([tensor.numel() for tensor in bucket])):
            tensor.copy_(mean.view(tensor.shape))


class PeriodicModelAverager:
    """Averages copies of a model that train apart, shard by shard, every `period` steps.

    Shard each copy over a group of its own, and call `average_parameters` after each step. It also
    fits torch's `PostLocalSGDOptimizer`.

    Args:
        period: The number of steps between averages.
        warmup_steps: The number of steps before the first.
        group: The ranks that hold this rank's shards in the other copies, as a process group or a
            1-D mesh. By default, those are found among all the ranks of the job.
    """

    def __init__(self, period: int, warmup_steps: int = 0, group: groups.Group = None) -> None:
        for name, value, least in ("period", period, 1), ("warmup_steps", warmup_steps, 0):
            if isinstance(value, bool) or not isinstance(value, int) or value < least:
                raise ValueError(
                    f"lazyshard: {name} must be an int of at least {least}, not {value!r}."
                )
        self.period, self.warmup_steps = period, warmup_steps
        self.step = 0
        self._group = group.get_group() if isinstance(group, DeviceMesh) else group
        self._subgroups: dict[str, Any] = {}

    def average_parameters(self, params: nn.Module | Iterable[Any]) -> None:
        """Counts a step, and averages if one is due. Takes parameters, their groups or a model."""
        due = self.step >= self.warmup_steps and (self.step - self.warmup_steps) % self.period == 0
        if due and dist.is_initialized():
            items = params.parameters() if isinstance(params, nn.Module) else params
            listed = [p for i in items for p in (i["params"] if isinstance(i, dict) else [i])]
            self._average(wrappers.inner(p for p in dict.fromkeys(listed) if p.requires_grad))
        self.step += 1

    def _twins(self, sharded: list[torch.Tensor], group: dist.ProcessGroup) -> dist.ProcessGroup:
        """Collective. The ranks of `group` that hold the same shards as this one."""
        row = _native.row_of(sharded[0])
        parts = [(_native.local_place(p), _native.local_elements(p).shape) for p in sharded]
        claims: list[Any] = [None] * group.size()
        dist.all_gather_object(claims, (row.index(groups.global_rank()), len(row), parts), group)
        ranks = dist.get_process_group_ranks(group)
        columns: dict[int, list[int]] = {}
        for rank, claim in zip(ranks, claims):
            column = columns.setdefault(claim[0], [])
            first = column[0] if column else ranks[0]
            expected = claims[ranks.index(first)]
            if claim[1] != expected[1] or (column and claim != expected):
                raise ValueError(
                    f"lazyshard: ranks {first} and {rank} have models that are sharded "
                    "differently, so they cannot be averaged. Shard every copy alike."
                )
            column.append(rank)
        if len(columns) == 1:
            return group
        if group.size() < dist.get_world_size():
            raise ValueError(
                f"lazyshard: the averager's group {ranks} has ranks with different shards. Pass "
                "the group of ranks that hold the same ones, such as a mesh's replicate dimension."
            )
        if (key := repr(columns)) not in self._subgroups:
            self._subgroups[key] = dist.new_subgroups_by_enumeration(list(columns.values()))[0]
        return self._subgroups[key]

    @torch.no_grad()
    def _average(self, parameters: list[torch.Tensor]) -> None:
        group = self._group or dist.group.WORLD
        assert group is not None
        if sharded := [p for p in parameters if is_sharded(p)]:
            _native.refuse_private(sharded, dist.get_world_size(), "PeriodicModelAverager")
            twins = self._twins(sharded, group)
            with overwriting(sharded):
                _average([(_native.local_elements(p), p.device) for p in sharded], twins)
        _average([(p, p.device) for p in parameters if not is_sharded(p)], group)
