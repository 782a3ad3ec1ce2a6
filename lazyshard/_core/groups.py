"""Turns the `group` argument into the grid of ranks that the native library works on."""

import dataclasses
import os
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from lazyshard import _compat

Group = dist.ProcessGroup | DeviceMesh | None

Line = tuple[str, list[int]]  # A process group's name, and the job's numbers for its ranks.


@dataclasses.dataclass(frozen=True)
class Grid:
    """The ranks of a row split each tensor among them, and the rows are copies of one another."""

    rows: list[list[int]]
    row: Line  # This rank's. It names the groups and does not keep them alive.
    column: Line

    @property
    def names(self) -> tuple[str, list[int], str, list[int]]:
        """As the native library takes it."""
        return *self.row, *self.column

    @property
    def ranks(self) -> set[int]:
        return {rank for row in self.rows for rank in row}


ALONE: Any = object()  # In place of a group: this rank by itself, whatever the job.


def _line(group: dist.ProcessGroup | None) -> Line:
    if group is None:
        return "", [global_rank()]
    return _compat.group_name(group), dist.get_process_group_ranks(group)


def global_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def start_default_group(device: torch.device) -> None:
    backend = dist.get_default_backend_for_device(device)
    if device.type == "cpu":
        dist.init_process_group(backend)
        return
    # From torch 2.15, NCCL binds to LOCAL_RANK unless it is told where the model is. Before that,
    # naming the device would change what barrier() and new_group() do.
    binds = device.index is not None and torch.__version__ >= "2.15"
    # Checkpoints and object collectives want the CPU served too.
    dist.init_process_group(
        f"cpu:gloo,{device.type}:{backend}", device_id=device if binds else None
    )


def resolve(group: Group, device: torch.device) -> Grid:
    if group is ALONE:
        return Grid([[global_rank()]], _line(None), _line(None))
    if group is None:
        if not dist.is_initialized():
            if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
                return Grid([[0]], _line(None), _line(None))
            start_default_group(device)
        group = dist.group.WORLD
    if isinstance(group, DeviceMesh):
        if group.ndim > 2:
            raise ValueError(
                f"lazyshard: group is a {group.ndim}-D DeviceMesh. Pass a 1-D mesh, a 2-D one "
                "(replicate by shard), a ProcessGroup or None."
            )
        if group.ndim == 2:
            row, column = _line(group.get_group(1)), _line(group.get_group(0))
            # A process group may order its ranks otherwise than the mesh does.
            rows = group.mesh.tolist()
            own = next(ranks for ranks in rows if global_rank() in ranks)
            return Grid([[ranks[own.index(r)] for r in row[1]] for ranks in rows], row, column)
        group = group.get_group()
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            "lazyshard: group must be a ProcessGroup that includes this rank, a DeviceMesh or "
            f"None, not {group!r}."
        )
    return Grid([_line(group)[1]], _line(group), _line(None))


def as_one_row(group: Group, grid: Grid) -> Grid:
    """Collective. The same ranks in one process group."""
    if isinstance(group, DeviceMesh) and group.ndim == 2:
        row = _line(_compat.flattened(group).get_group())
        return Grid([row[1]], row, _line(None))
    return grid
