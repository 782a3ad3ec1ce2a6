"""What a bug report should say about the machine."""

import os
import platform

import torch

import lazyshard
from lazyshard.check import _devices


def versions() -> dict[str, str]:
    found = {
        "lazyshard": lazyshard.__version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "system": platform.platform(),
    }
    if torch.version.cuda is not None:
        found["cuda"] = torch.version.cuda
    if torch.distributed.is_nccl_available():
        found["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    return found


def devices() -> list[str]:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    found = [f"cpu ({len(os.sched_getaffinity(0))} cores, {memory / 2**30:.0f} GB)"]
    if (best := _devices.best()).type != "cpu":
        describe = getattr(torch.get_device_module(best), "get_device_properties", None)
        for index in range(_devices.count(best)):
            card = describe(index) if describe else None
            details = f" ({card.name}, {card.total_memory / 2**30:.0f} GB)" if card else ""
            found.append(f"{best.type}:{index}{details}")
    return found


def settings() -> dict[str, str]:
    """The variables that change how lazyshard, NCCL or the allocator behave."""
    prefixes = "LAZYSHARD_", "NCCL_", "TORCH_NCCL_", "TORCH_DIST_", "GLOO_", "CUDA_VISIBLE_DEVICES"
    return {
        name: value
        for name, value in sorted(os.environ.items())
        if name.startswith(prefixes) or name.endswith("_ALLOC_CONF")
    }
