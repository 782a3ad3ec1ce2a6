"""Gives each rank of one host a device, and starts its process group."""

import os

import torch
import torch.distributed as dist

# NCCL refuses two ranks on one GPU, unless each seems to have a host to itself. They then talk over
# sockets, and their kernels must be small enough to take turns.
_NCCL_ON_A_SHARED_GPU = {
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "NCCL_MAX_CTAS": "2",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_CUMEM_HOST_ENABLE": "0",
    "NCCL_RAS_ENABLE": "0",
}

_claimed = torch.device("cpu")


def best() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def count(device: torch.device) -> int:
    """How many the ranks may use. With an index, `device` is the only one."""
    return (
        1 if device.type == "cpu" or device.index is not None else torch.accelerator.device_count()
    )


def parse(text: str) -> torch.device:
    """Raises ValueError unless this machine has that device."""
    names = ["cpu"]
    if (kind := best().type) != "cpu":
        names += [kind, *(f"{kind}:{index}" for index in range(torch.accelerator.device_count()))]
    if (name := text.strip().lower()) not in names:
        raise ValueError(f"torch finds no device {text!r} here. Choose from {', '.join(names)}.")
    return torch.device(name)


def sharing_variables(rank: int) -> dict[str, str]:
    """What a rank sets, before NCCL starts, if another rank has the same GPU."""
    return {"NCCL_HOSTID": f"rank{rank}", **_NCCL_ON_A_SHARED_GPU}


def claim(device: torch.device, rank: int, world: int) -> str:
    """Makes one of `device` this rank's, and returns the backend for init_process_group."""
    global _claimed
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if device.type == "cpu":
        return "gloo"
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if world > count(device):
        os.environ.update(sharing_variables(rank))
    index = rank % count(device) if device.index is None else device.index
    os.environ["LOCAL_RANK"] = str(index)  # From torch 2.15, NCCL binds to this by default.
    torch.accelerator.set_device_index(index)
    _claimed = torch.device(device.type, index)
    return f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device.type)}"


def current() -> torch.device:
    """What this rank has claimed."""
    return _claimed


def synchronize() -> None:
    if _claimed.type != "cpu":
        torch.accelerator.synchronize()
