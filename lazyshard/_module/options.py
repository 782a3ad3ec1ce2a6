"""Checks the arguments of `shard`, so that a mistake on one rank is an error on all."""

import contextlib
import dataclasses
import datetime
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from lazyshard import _native
from lazyshard._core import groups
from lazyshard._core.placement import ChunkShardingSpec
from lazyshard._module.precision import MixedPrecision
from lazyshard._module.specs import as_native, as_spec, match_specs

Ignored = nn.Module | torch.Tensor


@dataclasses.dataclass(frozen=True)
class Options:
    native: _native.Options  # With no device and no specs.
    precision: MixedPrecision
    specs: dict[str, ChunkShardingSpec]


def check_module(function: str, module: object) -> None:
    if not isinstance(module, nn.Module):
        is_tensor = function == "shard" and isinstance(module, torch.Tensor)
        hint = " For a tensor, use shard_tensor." if is_tensor else ""
        raise TypeError(
            f"lazyshard: {function} takes an nn.Module, not {type(module).__name__}.{hint}"
        )


@contextlib.contextmanager
def on_every_rank(grid: groups.Grid, device: torch.device) -> Iterator[dict[str, object]]:
    """Collective. If the body raises, or notes values that differ between ranks, all raise."""
    values: dict[str, object] = {}
    try:
        yield values
    except (TypeError, ValueError) as error:
        problem = str(error).removeprefix("lazyshard: ")
        with contextlib.suppress(ValueError):
            _native.check_arguments(grid.names, device, problem, [])
        raise
    lines = [f"{name}\t{value!r}" for name, value in values.items()]
    _native.check_arguments(grid.names, device, "", lines)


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


def _expect(name: str, value: object, kinds: Any, description: str) -> None:
    if not isinstance(value, kinds) or (isinstance(value, bool) and kinds is not bool):
        raise TypeError(f"lazyshard: {name} must be {description}, not {value!r}.")


def parse(
    grid: groups.Grid,
    strategy: object,
    precision: Any,
    cpu_offload: Any,
    specs: Any,
    transport: str,
    max_gathered_bytes: int | None,
    timeout: datetime.timedelta | None,
) -> Options:
    if not isinstance(transport, str):
        raise ValueError(
            f"lazyshard: transport must be 'auto', 'c10d', 'shm' or 'peer', not {transport!r}."
        )
    _expect("mixed_precision", precision, MixedPrecision | None, "a lazyshard.MixedPrecision")
    _expect("cpu_offload", cpu_offload, bool, "True or False")
    _expect("specs", specs, Mapping | None, "a dict from names or globs to ChunkShardingSpecs")
    _expect("max_gathered_bytes", max_gathered_bytes, int | None, "an int or None")
    _expect("timeout", timeout, datetime.timedelta | None, "a datetime.timedelta or None")
    for pattern in specs or ():
        _expect("a key of specs", pattern, str, "a parameter's name or a glob")
    precision = precision or MixedPrecision()
    specs = {pattern: as_spec(spec) for pattern, spec in (specs or {}).items()}
    native = _native.Options(
        transport=transport,
        max_gathered_bytes=max_gathered_bytes,
        strategy=str(getattr(strategy, "name", strategy)),
        param_dtype=precision.param_dtype,
        reduce_dtype=precision.reduce_dtype,
        cpu_offload=cpu_offload,
        device=None,
        specs={pattern: as_native(spec) for pattern, spec in specs.items()},
        timeout_ms=None if timeout is None else timeout // datetime.timedelta(milliseconds=1),
    )
    try:
        native["strategy"] = _native.check_options(native, has_replicas=bool(grid.column[0]))
    except RuntimeError:  # No int64 holds a number, or no UTF-8 a text.
        shown = f"{strategy=}, {transport=}, {max_gathered_bytes=}"
        raise ValueError(f"lazyshard: one of {shown} is out of range.") from None
    native["specs"] = {}
    return Options(native, precision, specs)


def check_specs(module: nn.Module, specs: dict[str, ChunkShardingSpec]) -> None:
    _, used = match_specs(module, specs)
    for pattern in specs:
        if pattern not in used:
            example = next((name for name, _ in module.named_parameters()), "weight")
            raise ValueError(
                f"lazyshard: '{pattern}' in specs matches no parameter. Use names as "
                f"named_parameters gives them, such as '{example}', or globs of them."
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
