"""Turns the `group` argument into the name by which the native library knows it."""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from lazyshard import _torch_internals

Group = dist.ProcessGroup | DeviceMesh | None

_WORLD_OF_ONE = ""


def resolve(group: Group, device: torch.device) -> str:
    if group is None:
        if not dist.is_initialized():
            if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
                return _WORLD_OF_ONE
            dist.init_process_group(dist.get_default_backend_for_device(device))
        group = dist.group.WORLD
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(
                f"lazyshard: group is a {group.ndim}-D DeviceMesh. "
                "Pass a 1-D mesh, a ProcessGroup or None."
            )
        group = group.get_group()
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            "lazyshard: group must be a ProcessGroup that includes this rank, a 1-D DeviceMesh or "
            f"None, not {group!r}."
        )
    return _torch_internals.group_name(group)
