"""Checks the arguments of `shard`, so that a mistake on one rank is an error on all."""

import contextlib
import dataclasses
import datetime
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from lazyshard import _groups, _native, _specs
from lazyshard._placement import ChunkShardingSpec
from lazyshard._precision import MixedPrecision

Ignored = nn.Module | torch.Tensor

_STRATEGIES = ("full_shard", "shard_grad_op", "no_shard")
_HYBRIDS = {"hybrid_shard": "full_shard", "_hybrid_shard_zero2": "shard_grad_op"}


@dataclasses.dataclass(frozen=True)
class Options:
    strategy: str
    precision: MixedPrecision
    cpu_offload: bool
    specs: dict[str, ChunkShardingSpec]
    transport: str
    max_gathered_bytes: int | None
    timeout_ms: int | None


def check_module(function: str, module: object) -> None:
    if not isinstance(module, nn.Module):
        is_tensor = function == "shard" and isinstance(module, torch.Tensor)
        hint = " For a tensor, use shard_tensor." if is_tensor else ""
        raise TypeError(
            f"lazyshard: {function} takes an nn.Module, not {type(module).__name__}.{hint}"
        )


@contextlib.contextmanager
def on_every_rank(grid: _groups.Grid, device: torch.device) -> Iterator[dict[str, object]]:
    """Collective. If the body raises, or notes values that differ between ranks, all raise."""
    values: dict[str, object] = {}
    try:
        yield values
    except (TypeError, ValueError) as error:
        problem = str(error).removeprefix("lazyshard: ")
        with contextlib.suppress(ValueError):
            _native.call("_check_arguments", grid.lines, device, problem, [])
        raise
    lines = [f"{name}\t{value!r}" for name, value in values.items()]
    _native.call("_check_arguments", grid.lines, device, "", lines)


def as_device(device: Any) -> torch.device:
    """With its index, as a tensor's has."""
    try:
        resolved = torch.device(device)
        if resolved.type == "cpu":
            return torch.device("cpu")
        if resolved.type != "meta":
            return torch.empty(0, device=resolved).device
    except (RuntimeError, TypeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise ValueError(f"lazyshard: the device {device!r} cannot be used: {reason}") from None
    raise ValueError("lazyshard: device must be a real one, such as 'cpu' or 'cuda', not 'meta'.")


def _strategy(strategy: object, grid: _groups.Grid) -> str:
    name = str(getattr(strategy, "name", strategy)).strip().lower()
    if name in _HYBRIDS and not grid.column[0]:
        raise ValueError(
            f"lazyshard: strategy {strategy!r} needs a 2-D DeviceMesh (replicate by shard)."
        )
    if name not in (*_STRATEGIES, *_HYBRIDS):
        raise ValueError(
            "lazyshard: strategy must be 'full_shard', 'shard_grad_op' or 'no_shard', "
            f"not {strategy!r}."
        )
    return _HYBRIDS.get(name, name)


def _expect(name: str, value: object, kinds: Any, description: str) -> None:
    if not isinstance(value, kinds) or (isinstance(value, bool) and kinds is not bool):
        raise TypeError(f"lazyshard: {name} must be {description}, not {value!r}.")


def parse(
    grid: _groups.Grid,
    strategy: object,
    precision: Any,
    cpu_offload: Any,
    specs: Any,
    transport: str,
    max_gathered_bytes: int | None,
    timeout: datetime.timedelta | None,
) -> Options:
    if transport not in ("auto", "c10d", "shm"):
        raise ValueError(
            f"lazyshard: transport must be 'auto', 'c10d' or 'shm', not {transport!r}."
        )
    _expect("mixed_precision", precision, MixedPrecision | None, "a lazyshard.MixedPrecision")
    _expect("cpu_offload", cpu_offload, bool, "True or False")
    _expect("specs", specs, Mapping | None, "a dict from names or globs to ChunkShardingSpecs")
    _expect("max_gathered_bytes", max_gathered_bytes, int | None, "an int or None")
    _expect("timeout", timeout, datetime.timedelta | None, "a datetime.timedelta or None")
    for pattern in specs or ():
        _expect("a key of specs", pattern, str, "a parameter's name or a glob")
    options = Options(
        _strategy(strategy, grid),
        precision or MixedPrecision(),
        cpu_offload,
        {pattern: _specs.as_spec(spec) for pattern, spec in (specs or {}).items()},
        transport,
        max_gathered_bytes,
        None if timeout is None else timeout // datetime.timedelta(milliseconds=1),
    )
    for name, value in ("max_gathered_bytes", max_gathered_bytes), ("timeout", options.timeout_ms):
        if value is not None and value <= 0:
            raise ValueError(f"lazyshard: {name} must be positive.")
    if options.specs and options.strategy == "no_shard":
        raise ValueError("lazyshard: strategy 'no_shard' splits nothing, so it takes no specs.")
    return options


def check_specs(
    module: nn.Module, specs: dict[str, ChunkShardingSpec], grid: _groups.Grid, device: torch.device
) -> None:
    matched, used = _specs.match_specs(module, specs)
    for pattern in specs:
        if pattern not in used:
            example = next((name for name, _ in module.named_parameters()), "weight")
            raise ValueError(
                f"lazyshard: '{pattern}' in specs matches no parameter. Use names as "
                f"named_parameters gives them, such as '{example}', or globs of them."
            )
    for name, spec in matched.values():
        _specs.as_numbers(spec, grid, name)
        named = _specs.named_device(spec, name)
        if named is not None and as_device(named) != device:
            raise ValueError(
                f"lazyshard: the spec of {name} names the device {named}, but the model is to be "
                f"on {device}. Make them agree, with device= or with placements such as 'rank:0'."
            )


def ignored_items(module: nn.Module, ignore: Ignored | Iterable[Ignored]) -> list[Ignored]:
    items = [ignore] if isinstance(ignore, nn.Module | torch.Tensor) else list(ignore)
    everything = (*module.modules(), *module.parameters(), *module.buffers()) if items else ()
    members = set(map(id, everything))
    for item in items:
        if id(item) not in members:
            shown = repr(item) if isinstance(item, str) else f"a {type(item).__name__}"
            raise ValueError(
                f"lazyshard: ignore takes the model's own parameters and submodules, "
                f"and {shown} is not one."
            )
    return items
