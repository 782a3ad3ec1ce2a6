"""A test-only accelerator, "sim", that reports the stream mistakes a GPU would punish at random.

See Note [What the device promises] in timeline.h.
"""

import collections
import contextlib
import functools
import os
from pathlib import Path

import torch
import torch.distributed as dist

from sim import batch_norm, device_module

BACKEND = "simccl"
GLOO_BACKEND = "simgloo"  # As gloo treats CUDA tensors.
NCCL2_BACKEND = "simccl2"  # As torch's newer NCCL backend, whose blocking calls return a work.
PATIENCE = 30.0  # How many seconds the host waits for a collective before that counts as a hang.

_IMITATED = {BACKEND: "nccl-sim", GLOO_BACKEND: "gloo", NCCL2_BACKEND: "nccl2-sim"}
_COUNTED = "launches", "host_syncs", "allocator_misses", "bytes_through_host"
_COUNTED += "collectives", "connections"

_BUILT = Path(__file__).parents[2] / "build" / "tests" / "libsim_device.so"


@functools.cache
def install():
    """Makes sim this process's accelerator, for good. Call it before the first backward pass."""
    torch.utils.rename_privateuse1_backend("sim")
    torch.ops.load_library(os.environ.get("LAZYSHARD_SIM_LIBRARY", _BUILT))
    torch._register_device_module("sim", device_module)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    torch.ops.sim.set_patience(PATIENCE)
    batch_norm.register()
    for backend, imitated in _IMITATED.items():
        make = functools.partial(_make_backend, imitated)
        dist.Backend.register_backend(backend, make, extended_api=True, devices=["sim"])
    # After init_process_group(device_id=...), new_group calls it on the ranks that it leaves out.
    torch._C._distributed_c10d.Backend.perform_nocolor_split = lambda self, device: None


def counts():
    """What this process has done so far that costs time on a real device. See counts.h."""
    return collections.Counter(dict(zip(_COUNTED, torch.ops.sim.counts())))


@contextlib.contextmanager
def patience(seconds):
    torch.ops.sim.set_patience(seconds)
    try:
        yield
    finally:
        torch.ops.sim.set_patience(PATIENCE)


@contextlib.contextmanager
def size(nbytes):
    """Tensors may take no more than that beside those that exist now."""
    torch.ops.sim.set_size(torch.accelerator.memory_allocated() + nbytes)
    try:
        yield
    finally:
        torch.ops.sim.set_size(0)


@contextlib.contextmanager
def implicit_syncs():
    """A kernel's first launch and the driver's allocations wait for every running collective."""
    torch.ops.sim.set_implicit_syncs(True)
    try:
        yield
    finally:
        torch.ops.sim.set_implicit_syncs(False)


@contextlib.contextmanager
def lazy_connections():
    """A first collective of the program's blocks until all ranks are in it, as lazyshard's do."""
    torch.ops.sim.set_lazy_connections(True)
    try:
        yield
    finally:
        torch.ops.sim.set_lazy_connections(False)


@contextlib.contextmanager
def peer_fault(fault):
    """See Driver in peer_driver.cpp."""
    torch.ops.sim.set_peer_fault(fault)
    try:
        yield
    finally:
        torch.ops.sim.set_peer_fault("")


def take_violations():
    """The messages of the violations since the last call, whether or not they were caught."""
    return torch.ops.sim.take_violations()


def _make_backend(name, group, _options):
    store, rank, size = group.store, group.group_rank, group.group_size
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    options._timeout, options._threads = group.timeout, 1
    options.global_ranks_in_group = group.global_ranks_in_group
    gloo = dist.ProcessGroupGloo(store, rank, size, options)
    carrier = dist.ProcessGroup(store, rank, size)
    carrier._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, gloo)
    torch.ops.sim.add_backend(carrier.boxed(), name, group.group_id)
    return carrier._get_backend(torch.device("sim"))
