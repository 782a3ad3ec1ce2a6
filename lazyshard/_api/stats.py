"""`stats`."""

import dataclasses

import torch
from torch import nn

from lazyshard import _native
from lazyshard._core import wrappers


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stats:
    """This rank's figures for one model, since `shard`. Gradients and optimizer state count too.

    Attributes:
        shard_bytes: The bytes of parameters that this rank stores.
        window_bytes: The bound on gathered parameters.
        gathered_bytes: What is gathered now.
        peak_gathered_bytes: The most that has been at once.
        gathers: How many times a unit or a single tensor was gathered.
        planned_gathers: How many of those needed no request.
        prefetched_gathers: How many had been started before an op needed them.
        received_bytes: What those gathers brought from other ranks. Shared memory brings none.
        row_reads: How many times only some rows of a tensor were fetched. Those are no gathers.
        requests: Point-to-point requests sent, for data or for norms.
        reductions: Buckets of gradients reduced.
        control_messages: Messages without tensor data sent, for everything on the model's group.
        gather_wait_ns: The time spent waiting for gathers.
        reduction_wait_ns: The time spent waiting for gradients.
        arena_bytes: Device memory that the peer transport holds, for everything on the model's
            group. torch's allocator does not count it.
        private_bytes: What this rank holds whole because the ranks differ: values, gradients and
            optimizer state.
    """

    shard_bytes: int
    window_bytes: int
    gathered_bytes: int
    peak_gathered_bytes: int
    gathers: int
    planned_gathers: int
    received_bytes: int
    row_reads: int = 0
    requests: int
    reductions: int
    control_messages: int
    prefetched_gathers: int = 0
    gather_wait_ns: int = 0
    reduction_wait_ns: int = 0
    arena_bytes: int = 0
    private_bytes: int = 0


def stats(module: nn.Module | torch.Tensor) -> Stats:
    """This rank's figures for a sharded model or tensor. It involves no other rank."""
    if not isinstance(module, nn.Module | torch.Tensor):
        raise TypeError(
            f"lazyshard: stats takes a module or a tensor, not {type(module).__name__}."
        )
    tensors = list(module.parameters()) if isinstance(module, nn.Module) else [module]
    with wrappers.gradients_on_carriers(tensors):
        return Stats(**_native.stats(wrappers.inner(tensors)))
