"""Parameters that are wrappers: which can be sharded, and how their gradients are averaged."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lazyshard import _compat, _native
from lazyshard._core import groups, wrappers
from lazyshard._core.tensor import is_sharded
from lazyshard._core.wrappers import carrier_of, is_wrapper

# The modules that have one, by id. A wrapper itself must have no weak reference.
_owners: dict[int, weakref.ref[nn.Module]] = {}


def _check_trainable(name: str, parameter: Tensor) -> None:
    if parameter.requires_grad and is_wrapper(carrier_of(parameter)):
        raise ValueError(
            f"lazyshard: '{name}' is a {type(carrier_of(parameter)).__name__} with no single inner "
            "tensor of its shape, so its gradient cannot be sharded. Freeze it with "
            "requires_grad_(False), or pass it in `ignore`."
        )


def _describe(name: str, dtensor: Any, ranks: set[int], device: torch.device | None) -> str:
    mesh = dtensor.device_mesh
    if shared := sorted(ranks.intersection(mesh.mesh.flatten().tolist()) - {groups.global_rank()}):
        raise ValueError(
            f"lazyshard: '{name}' is a DTensor whose mesh has rank {shared[0]}, and so has the "
            "group to shard it over. Pass the data-parallel dimension as the group, such as "
            "group=mesh['dp'], and give the DTensor only the other dimensions."
        )
    if mesh.get_coordinate() is None or any(p.is_partial() for p in dtensor.placements):
        raise ValueError(
            f"lazyshard: '{name}' is a DTensor that is partial, or whose mesh lacks this rank. "
            "Redistribute it, or pass it in `ignore`."
        )
    if device is not None and device.type != mesh.device_type:
        raise ValueError(
            f"lazyshard: '{name}' is a DTensor on a {mesh.device_type} mesh, so it cannot move to "
            f"{device.type}. Make the mesh on that device."
        )
    return f"placed {dtensor.placements} at {list(mesh.get_coordinate())} of {list(mesh.shape)}"


def check(
    parameters: Mapping[str, Tensor], grid: groups.Grid, device: torch.device | None
) -> dict[str, str]:
    """Raises for one that cannot be sharded. Returns what must be alike on the grid's ranks."""
    facts = {}
    for name, parameter in parameters.items():
        _check_trainable(name, parameter)
        if _compat.is_dtensor(parameter):
            facts[f"'{name}'"] = _describe(name, parameter, grid.ranks, device)
    return facts


def note_sharded(root: nn.Module) -> None:
    """Remembers its wrappers. Those whose inner tensors have moved come to report the device."""
    for _, module in _compat.walk(root):
        for parameter in filter(is_wrapper, _compat.own_parameters(module).values()):
            key = id(module)
            _owners.setdefault(key, weakref.ref(module, lambda _, key=key: _owners.pop(key, None)))  # type: ignore[misc]
            homes = [t.device for t in wrappers.inner([parameter]) if is_sharded(t)]
            if homes and homes[0] != parameter.device:
                _native.rebind(parameter, wrappers.rebuilt(parameter, lambda tensor: tensor))
    with announced():  # From now on, a backward that misses them raises.
        pass


def _live() -> dict[int, tuple[str, Tensor]]:
    """The sharded wrappers, by id, in an order that the ranks share."""
    owners = (reference() for reference in list(_owners.values()))
    return {
        id(p): (name, p)
        for module in owners
        if module is not None
        for name, p in _compat.own_parameters(module).items()
        if is_wrapper(p) and p.is_leaf and wrappers.holds_shards(p)
    }


@contextlib.contextmanager
def announced() -> Iterator[list[Tensor]]:
    """Inside, the native library knows the sharded wrappers that can be trained."""
    found = []
    for name, parameter in _live().values():
        _check_trainable(name, parameter)
        if parameter.requires_grad:
            found.append(parameter)
    if not found:
        yield []
        return
    try:
        _native.set_wrappers(found, [carrier_of(p) for p in found])
        yield found
    finally:
        _native.set_wrappers([], [])


def unwrap_gradient(parameter: Any, grad: Any) -> Tensor:
    """This rank's part. A sequence-parallel layer's is first summed over the DTensor's mesh."""
    if not (_compat.is_dtensor(parameter) and _compat.is_dtensor(grad)):
        return grad  # type: ignore[no-any-return]
    local: Any = _compat.local_of(grad)
    if grad.placements != parameter.placements:
        with torch.no_grad(), _compat.no_function_modes(), _compat.without_modes():
            local = _compat.local_of(grad.redistribute(placements=parameter.placements))
    return local.wait() if hasattr(local, "wait") else local  # type: ignore[no-any-return]


def _set_gradient(parameter: Tensor, local: Tensor) -> None:
    if wrappers.local_gradient(parameter.grad) is not local:
        _native.set_grads([parameter], [wrappers.placed_like(parameter, local)])


def wrap_gradients(parameters: Sequence[Tensor]) -> None:
    """Moves the averages from the carriers to their wrappers."""
    pairs = [(p, carrier_of(p)) for p in parameters if is_wrapper(p)]
    for parameter, carrier in pairs:
        if carrier.grad is not None:
            _set_gradient(parameter, carrier.grad)
    _native.set_grads([carrier for _, carrier in pairs], [None] * len(pairs))


def _check_unchanged(found: list[tuple[Tensor, Tensor | None]]) -> None:
    for parameter, grad in found:
        was_stepped = parameter.grad is None and carrier_of(parameter).grad is None
        if parameter.grad is not grad and not was_stepped:
            raise RuntimeError(
                f"lazyshard: {_native.name_of(carrier_of(parameter))} had its .grad replaced on "
                f"rank {groups.global_rank()} while backward() was averaging it. Return that term "
                "from the backward, or edit .grad afterwards."
            )


@contextlib.contextmanager
def in_backward(unsynced: Sequence[Tensor], is_alone: bool) -> Iterator[Callable[[], None]]:
    """Gives a check, for when autograd has finished, that no write to a `.grad` is being lost."""
    with announced() as trained:
        local = set(map(id, unsynced if trained else ()))
        synced = [] if is_alone else [p for p in trained if id(p) not in local]
        for parameter in synced:
            if parameter.grad is not None:
                _set_gradient(parameter, unwrap_gradient(parameter, parameter.grad))
        with wrappers.gradients_on_carriers(trained):
            yield functools.partial(_check_unchanged, [(p, p.grad) for p in synced])


def cast_for_forward(parameter: Tensor, dtype: torch.dtype) -> Tensor:
    """A wrapper around a lazy cast of the carrier."""
    carrier = carrier_of(parameter)
    (lazy,) = _native.cast_for_forward([carrier], dtype)
    if lazy is carrier:
        return parameter
    cast = wrappers.rebuilt(parameter, lambda tensor: lazy if tensor is carrier else tensor)
    if cast.dtype != dtype:
        return parameter
    _native.attach_forward_cast(cast, parameter)
    return cast
