"""A test-only accelerator, "sim", that reports the stream mistakes a GPU would punish at random.

See Note [What the device promises] in timeline.h.
"""

import functools
import os
from pathlib import Path

import torch
import torch.distributed as dist

from sim import device_module

BACKEND = "simccl"
GLOO_BACKEND = "simgloo"  # As gloo treats CUDA tensors.

_BUILT = Path(__file__).parents[2] / "build" / "tests" / "libsim_device.so"


@functools.cache
def install():
    """Makes sim this process's accelerator, for good. Call it before the first backward pass."""
    torch.utils.rename_privateuse1_backend("sim")
    torch.ops.load_library(os.environ.get("LAZYSHARD_SIM_LIBRARY", _BUILT))
    torch._register_device_module("sim", device_module)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    for backend, imitated in (BACKEND, "nccl-sim"), (GLOO_BACKEND, "gloo"):
        make = functools.partial(_make_backend, imitated)
        dist.Backend.register_backend(backend, make, devices=["sim"])


def take_violations():
    """The messages of the violations since the last call, whether or not they were caught."""
    return torch.ops.sim.take_violations()


def _make_backend(name, store, rank, size, timeout):
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    options._timeout, options._threads = timeout, 1
    gloo = dist.ProcessGroupGloo(store, rank, size, options)
    carrier = dist.ProcessGroup(store, rank, size)
    carrier._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, gloo)
    torch.ops.sim.add_backend(carrier.boxed(), name)
    return carrier._get_backend(torch.device("sim"))
