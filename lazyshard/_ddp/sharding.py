"""Shards a module as a DDP program expects of it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from lazyshard import _native
from lazyshard._api.model import shard, unshard
from lazyshard._core import groups, wrappers
from lazyshard._core.tensor import is_sharded
from lazyshard._ddp import parking
from lazyshard._module import gates, registry
from lazyshard._module.sharding import Sharding

Options = dict[str, Any]

# The launcher sets these. The first gives the options for a process group, or for the default one.
default_options: Callable[[Any], Options] = lambda group: {"group": group}
listeners: list[Callable[[nn.Module], None]] = []


def _owners(module: nn.Module) -> list[tuple[nn.Module, Sharding]]:
    """The sharded models that have some of its parameters."""
    own = set(map(id, module.parameters()))
    return [
        (root, sharding)
        for root, sharding in registry.live()
        if not parking.is_parked(root) and not own.isdisjoint(map(id, root.parameters()))
    ]


def _is_covered(module: nn.Module) -> bool:
    known = {id(p) for root, _ in _owners(module) for p in root.parameters()}
    return all(id(p) in known for p in module.parameters())


def _device_of(module: nn.Module) -> torch.device | None:
    """The accelerator that has all its parameters, if there is one."""
    devices = {p.device for p in module.parameters()}
    return (
        devices.pop()
        if len(devices) == 1 and next(iter(devices)).type not in ("cpu", "meta")
        else None
    )


def hand_over(module: nn.Module, moves_inputs: bool) -> None:
    """From now on the program places the inputs, and only a wrapper has gradients averaged."""
    if not moves_inputs and (sharding := registry.sharding_of(module)):
        sharding.policy.device = None
    gates.gate_of(module)
    for listener in listeners:
        listener(module)


def _shard_anew(
    module: nn.Module, options: Options, device: torch.device | None, names: frozenset[str]
) -> None:
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    ignored: list[Any] = [tensor for name, tensor in tensors.items() if name in names]
    if device is not None and options.get("device") is None:
        options = options | {"device": device}  # On every rank, whether it has parked or not.
        for tensor in ignored:
            if isinstance(tensor, nn.Parameter) and tensor.device != device:
                _native.rebind(tensor, tensor.detach().to(device))
        ignored += [buffer for buffer in module.buffers() if buffer.device != device]
    given = options.get("ignore", ())
    ignored += [given] if isinstance(given, nn.Module | torch.Tensor) else given
    gate = gates.gate_of(module)
    options = options | {"ignore": ignored}
    shard(module, **options)
    gates.restore(gate)


def shard_for_ddp(
    module: nn.Module, group: Any, options: Options, keeps_parameters: bool, keeps_buffers: bool
) -> None:
    """Collective. What is not kept takes the first rank's values.

    A module that is sharded over those ranks already stays as it is, unless there are `options`.
    """
    device = _device_of(module)
    parking.take_to_host(module)
    chosen = default_options(group) | options
    ranks = groups.resolve(chosen["group"], device or torch.device("cpu")).ranks
    experts = [part for part, own in registry.inside(module) if own.grid.ranks < ranks]
    others = [root for root, sharding in _owners(module) if sharding.grid.ranks != ranks]
    if any(root not in experts for root in others):
        unshard(module)
    names = frozenset(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
    stored = lambda: wrappers.named_inner(dict(module.named_parameters()))
    parameters = stored().items() if keeps_parameters else ()
    own = {name: p.data for name, p in parameters if not (p.is_meta or is_sharded(p))}
    buffers = module.named_buffers() if keeps_buffers else ()
    own |= {name: b.clone() for name, b in buffers if not (b.is_meta or is_sharded(b))}
    sharded = [p for p in stored().values() if is_sharded(p)]

    is_all_parts = bool(others) and len(others) == len(_owners(module))
    stays = not options and not names and _is_covered(module) and not is_all_parts
    if stays:
        set_reduce_dtype(module, None)
        registry.adopt_new_parameters()
    else:
        _shard_anew(module, chosen, device, names)
    if sharded and not keeps_parameters:
        _native.take_first_values(sharded)
    if not stays:
        tensors = stored() | dict(module.named_buffers())
        for name in [name for name in own if name not in names]:
            tensors[name].data.copy_(own.pop(name))
    if names and (sharding := registry.sharding_of(module)):
        gates.gate_of(module).ignored_names = sharding.ignored_names = names
    hand_over(module, moves_inputs=stays or options.get("device") is not None)


def set_reduce_dtype(module: nn.Module, dtype: torch.dtype | None) -> None:
    """Collective. With None, that of its own options."""
    for root, sharding in _owners(module):
        wanted = dtype or sharding.options.precision.reduce_dtype
        if wanted != sharding.options.native["reduce_dtype"]:
            native = sharding.options.native | {"reduce_dtype": wanted}
            sharding.options = dataclasses.replace(sharding.options, native=native)
            sharding.apply(root, buffers={}, device=None)
