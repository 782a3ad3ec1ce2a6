"""`shard` and `unshard`."""

import datetime
import weakref
from collections.abc import Iterable
from typing import TypeVar

import torch
from torch import nn

from lazyshard import _groups, _hooks, _native, _pointer_users, _registry
from lazyshard._tensor import is_sharded, mark_plain

M = TypeVar("M", bound=nn.Module)
Ignored = nn.Module | torch.Tensor


def _check_module(function: str, module: object) -> None:
    if not isinstance(module, nn.Module):
        hint = " For a tensor, use shard_tensor." if isinstance(module, torch.Tensor) else ""
        raise TypeError(
            f"lazyshard: {function} takes an nn.Module, not {type(module).__name__}.{hint}"
        )


def _check_options(
    strategy: object, transport: object, max_gathered_bytes: object, timeout: object
) -> None:
    if str(getattr(strategy, "name", strategy)).lower() != "full_shard":
        raise ValueError(f"lazyshard: strategy must be 'full_shard', not {strategy!r}.")
    if transport not in ("auto", "c10d", "shm"):
        raise ValueError(
            f"lazyshard: transport must be 'auto', 'c10d' or 'shm', not {transport!r}."
        )
    if isinstance(max_gathered_bytes, bool) or not isinstance(max_gathered_bytes, int | None):
        raise TypeError(
            f"lazyshard: max_gathered_bytes must be an int or None, not {max_gathered_bytes!r}."
        )
    if not isinstance(timeout, datetime.timedelta | None):
        raise TypeError(
            f"lazyshard: timeout must be a datetime.timedelta or None, not {timeout!r}."
        )


def _ignored_items(module: nn.Module, ignore: Ignored | Iterable[Ignored]) -> list[Ignored]:
    items = [ignore] if isinstance(ignore, nn.Module | torch.Tensor) else list(ignore)
    members = {
        id(member) for member in (*module.modules(), *module.parameters(), *module.buffers())
    }
    for item in items:
        if id(item) not in members:
            shown = repr(item) if isinstance(item, str) else f"a {type(item).__name__}"
            raise ValueError(
                f"lazyshard: ignore takes the model's own parameters and submodules, "
                f"and {shown} is not one."
            )
    return items


def _buffers_to_copy(module: nn.Module, ignored: list[Ignored]) -> dict[str, torch.Tensor]:
    skipped = {
        id(t)
        for item in ignored
        for t in (item.buffers() if isinstance(item, nn.Module) else [item])
    }
    return {
        name: buffer
        for name, buffer in module.named_buffers()
        if id(buffer) not in skipped
        and type(buffer) is torch.Tensor
        and buffer.layout == torch.strided
        and not (buffer.is_meta or is_sharded(buffer))
    }


def shard(
    module: M,
    *,
    group: _groups.Group = None,
    strategy: str = "full_shard",
    ignore: Ignored | Iterable[Ignored] = (),
    transport: str = "auto",
    max_gathered_bytes: int | None = None,
    timeout: datetime.timedelta | None = None,
) -> M:
    """Leaves each rank with its share of the parameters, gradients and optimizer state, in place.

    Every rank must call it, and starts from rank 0's parameters and buffers.

    Args:
        module: The model. It is also the result.
        group: A process group or a 1-D device mesh. By default, the default group, started from
            torchrun's variables if need be; without a launcher, a world of one.
        strategy: "full_shard".
        ignore: Parameters or submodules to leave alone: not sharded, and not averaged.
        transport: "c10d", "shm" for CPU ranks on one host, or "auto", which obeys the variable
            LAZYSHARD_TRANSPORT and otherwise takes "shm" where it can.
        max_gathered_bytes: The most that stays gathered. By default, the two largest units.
        timeout: The longest that a rank waits for another. By default, the group's.
    """
    _check_module("shard", module)
    _check_options(strategy, transport, max_gathered_bytes, timeout)
    ignored = _ignored_items(module, ignore)
    device = next((p.device for p in module.parameters() if not p.is_meta), torch.device("cpu"))
    sharding = _registry.Sharding(
        group_name=_groups.resolve(group, device),
        transport=transport,
        max_gathered_bytes=max_gathered_bytes,
        timeout_ms=None if timeout is None else timeout // datetime.timedelta(milliseconds=1),
        ignored_parameters=[item for item in ignored if isinstance(item, torch.Tensor)],
        ignored_modules=weakref.WeakSet(item for item in ignored if isinstance(item, nn.Module)),
    )
    _hooks.install()
    sharding.apply(module, _buffers_to_copy(module, ignored))
    _registry.remember(module, sharding)
    _pointer_users.adapt(module)
    return module


def unshard(module: M) -> M:
    """Makes the parameters and their gradients whole and plain again, in place, on every rank.

    An optimizer's state follows at its next step. Gradients are no longer averaged.
    """
    _check_module("unshard", module)
    parameters = list(module.parameters())
    _native.call("unshard", parameters)
    for parameter in parameters:
        mark_plain(parameter)
    _registry.forget(module)
    _registry.leave_alone(module)
    return module
