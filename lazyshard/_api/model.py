"""`shard` and `unshard`."""

import contextlib
import datetime
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from lazyshard import _native
from lazyshard._core import groups, wrappers
from lazyshard._core.placement import ChunkShardingSpec
from lazyshard._core.tensor import mark_plain
from lazyshard._module import forward, gates, nesting, other_wrappers, quantized, registry, wrapped
from lazyshard._module.options import (
    Ignored,
    as_device,
    check_module,
    check_specs,
    ignored_items,
    on_every_rank,
    parse,
)
from lazyshard._module.precision import MixedPrecision
from lazyshard._module.sharding import Sharding
from lazyshard._patches import pointer_users, table

M = TypeVar("M", bound=nn.Module)


def _likely_device(module: nn.Module, device: Any) -> torch.device:
    """For starting the process group, which has to come before any error."""
    with contextlib.suppress(ValueError):
        if device is not None:
            return as_device(device)
    return next((p.device for p in module.parameters() if not p.is_meta), torch.device("cpu"))


def _parts_apart(root: nn.Module, outer: Sharding) -> list[tuple[nn.Module, Sharding, float]]:
    """The sharded parts that stay as they are, each with the factor for its gradients."""
    ignored, parts = outer.ignored_ids(), []
    for part, own in registry.inside(root):
        if ignored.issuperset(map(id, part.parameters())):
            parts.append((part, own, 1.0))
        elif own.grid != outer.grid and own.grid.row[0] and own.grid.ranks <= outer.grid.ranks:
            parts.append((part, own, len(own.grid.ranks) / len(outer.grid.ranks)))
    return parts


def shard(
    module: M,
    *,
    group: groups.Group = None,
    strategy: Any = "full_shard",
    device: torch.device | str | int | None = None,
    mixed_precision: MixedPrecision | None = None,
    cpu_offload: bool = False,
    specs: Mapping[str, ChunkShardingSpec] | None = None,
    ignore: Ignored | Iterable[Ignored] = (),
    transport: str = "auto",
    max_gathered_bytes: int | None = None,
    timeout: datetime.timedelta | None = None,
) -> M:
    """Leaves each rank with its share of the parameters, gradients and optimizer state, in place.

    Every rank must call it, and starts from rank 0's parameters and buffers. Of a DTensor or a
    quantized weight it shards the inner tensors. A part that is already sharded over some of
    these ranks is taken for experts, and stays so.

    Args:
        module: The model. It is also the result.
        group: A process group, a 1-D device mesh, or a 2-D one (replicate by shard). By default,
            the default group, started from torchrun's variables if need be; without a launcher, a
            world of one.
        strategy: "full_shard"; "shard_grad_op", which keeps parameters gathered from forward
            through backward; or "no_shard", in which every rank stores everything.
        device: Where the model goes, and forward's inputs with it. A model on the meta device needs
            one, and must then be initialized or loaded.
        mixed_precision: The dtypes in which forward runs and gradients travel.
        cpu_offload: Whether shards, gradients and the optimizer's step are on the host.
        specs: How to split the parameters that these names or globs match.
        ignore: Parameters or submodules to leave alone: not sharded, moved, cast or averaged.
        transport: "c10d", "shm" for CPU ranks on one host, "peer" for GPUs on one host, or
            "auto", which obeys the variable LAZYSHARD_TRANSPORT and otherwise takes one of the
            last two where it can.
        max_gathered_bytes: The most that stays gathered. By default, the two largest units.
        timeout: The longest that a rank waits for another. By default, the group's.
    """
    check_module("shard", module)
    table.install()
    home = _likely_device(module, device)
    grid = groups.resolve(group, home)
    with on_every_rank(grid, home) as alike:
        other_wrappers.check_not_wrapped(module)
        options = parse(
            grid,
            strategy,
            mixed_precision,
            cpu_offload,
            specs,
            transport,
            max_gathered_bytes,
            timeout,
        )
        target = None if device is None else as_device(device)
        ignored = ignored_items(module, ignore)
        check_specs(module, options.specs)
        sharding = Sharding(
            grid=grid,
            options=options,
            ignored_tensors=[item for item in ignored if isinstance(item, torch.Tensor)],
            ignored_modules=weakref.WeakSet(i for i in ignored if isinstance(i, nn.Module)),
        )
        parts = _parts_apart(module, sharding)
        sharding.ignored_modules.update(part for part, *_ in parts)
        alike.update(
            strategy=options.native["strategy"],
            device=target and target.type,
            mixed_precision=options.precision,
            cpu_offload=cpu_offload,
        )
        alike.update(wrapped.check(sharding.split(module)[0], grid, target))
    if options.native["strategy"] == "no_shard":
        sharding.grid = groups.as_one_row(group, grid)
    sharding.start(module, target)
    registry.remember(module, sharding)
    for part, own, factor in parts:
        forward.restore(part)
        forward.adapt(part, own.policy)
        registry.remember(part, own)
        nesting.scale_gradients(part, factor)
    gates.remove(module)
    pointer_users.adapt(module)
    return module


def unshard(module: M) -> M:
    """Makes the parameters and their gradients whole and plain again, in place, on every rank.

    An optimizer's state follows at its next step. Gradients are no longer averaged, and forward no
    longer casts or moves anything.
    """
    check_module("unshard", module)
    parameters = list(module.parameters())
    with quantized.keeping_aliases(module), wrappers.gradients_on_carriers(parameters):
        _native.unshard(wrappers.inner(parameters))
    for parameter in parameters:
        mark_plain(parameter)
    forward.restore(module)
    nesting.remove(module)
    registry.forget(module)
    registry.leave_alone(module)
    return module
