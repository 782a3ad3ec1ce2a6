"""Keeps a large model on the host between `model.to(device)` and the wrapper that shards it.

The move is no collective call, so each rank offloads the model by itself, as a world of one. The
parameters report the device, and ops on them work there.
"""

import weakref

import torch
from torch import nn

from lazyshard import _compat, _native
from lazyshard._api.model import shard, unshard
from lazyshard._core import groups
from lazyshard._core.tensor import is_sharded, mark_plain
from lazyshard._module import forward, gates, registry

_SHARE = 3  # A model is parked if it takes more than a third of the free memory.

_parked: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def _free_bytes(device: torch.device) -> int:
    try:
        free, _ = torch.accelerator.get_memory_info(device)
    except RuntimeError:  # Not every accelerator can tell.
        return 0
    return int(free)


def is_too_large(module: nn.Module, device: torch.device, dtype: torch.dtype | None) -> bool:
    accelerator = torch.accelerator.current_accelerator()
    parameters = list(module.parameters())
    if accelerator is None or accelerator.type != device.type or not parameters:
        return False
    if not all(
        type(p) is nn.Parameter and p.is_cpu and p.layout == torch.strided for p in parameters
    ):
        return False
    size = lambda p: dtype.itemsize if dtype and p.is_floating_point() else p.element_size()
    return _SHARE * sum(p.numel() * size(p) for p in parameters) > _free_bytes(device)


def park(module: nn.Module, device: torch.device) -> None:
    shard(module, group=groups.ALONE, device=device, cpu_offload=True, transport="c10d")
    forward.restore(module)
    gates.gate_of(module)  # It stays closed, so its backwards concern no other rank.
    _parked.add(module)


def is_parked(module: nn.Module) -> bool:
    return module in _parked


def take_to_host(module: nn.Module) -> None:
    """Makes its parked parameters plain host tensors, without a copy."""
    own = set(map(id, module.parameters())) if _parked else set()
    for parked in list(_parked):
        for parameter in parked.parameters():
            if (
                id(parameter) in own
                and is_sharded(parameter)
                and _native.count_ranks(parameter) == 1
            ):
                with _compat.Unobserved():
                    elements = _native.local_elements(parameter)
                    _native.rebind(
                        parameter, elements.as_strided(parameter.shape, parameter.stride())
                    )
                mark_plain(parameter)
        if own.issuperset(map(id, parked.parameters())):
            _parked.discard(parked)
            registry.forget(parked)
            gates.remove(parked)
        elif (sharding := registry.sharding_of(parked)) is not None:
            sharding.ignored_tensors += [p for p in parked.parameters() if id(p) in own]


@_compat.uncompiled
def finish_moves(*_: object) -> None:
    """Training has begun, so what is still parked will get no wrapper. It moves if it fits."""
    for module in list(_parked):
        sharded = [p for p in module.parameters() if is_sharded(p) and _native.count_ranks(p) == 1]
        is_whole = sharded and len(sharded) == len(list(module.parameters()))
        if is_whole and 2 * sum(p.nbytes for p in sharded) < _free_bytes(sharded[0].device):
            _parked.discard(module)
            gates.remove(unshard(module))
