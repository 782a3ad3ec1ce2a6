"""`load`: finds each part in a checkpoint, checks that all fit, and only then reads them."""

import warnings
from collections.abc import Iterator, MutableMapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from lazyshard import _native
from lazyshard._checkpoint import background, progress, sources
from lazyshard._checkpoint import extra as extras
from lazyshard._checkpoint.agreement import Ranks, check_same_values
from lazyshard._checkpoint.boxes import loading
from lazyshard._checkpoint.dcp_folder import VERSION_FILE, DcpFolder, KeyPath
from lazyshard._checkpoint.models import ModelLoad
from lazyshard._checkpoint.optimizers import OptimizerLoad, Owners, owners_of
from lazyshard._checkpoint.stored import Source, Stored, by_source, read_whole
from lazyshard._core.scopes import scope_over
from lazyshard._core.wrappers import holds_shards, peeled

_UNCHANGED = "Nothing has been changed."

Targets = list[tuple[Stored, torch.Tensor]]
Load = ModelLoad | OptimizerLoad | extras.ValueLoad


class _Batches:
    """Hands out targets a few at a time, and tells how far the load has come."""

    def __init__(self, targets: Targets, advance: progress.Advance) -> None:
        self._advance, self._done = advance, 0
        self._total = 1 + 2 * sum(stored.shape.numel() for stored, _ in targets)  # Check and fill.

    def of(self, targets: Targets) -> Iterator[tuple[Source, Targets]]:
        batch, size = [], 0
        for index, (stored, tensor) in enumerate(targets, 1):
            batch.append((stored, tensor))
            size += stored.shape.numel()
            if index == len(targets) or size > max(self._total // progress.STEPS, 1 << 24):
                yield from by_source(batch).items()
                self._done, batch, size = self._done + size, [], 0
                self._advance(self._done / self._total)


def _read(targets: Targets, ranks: Ranks, batches: _Batches) -> None:
    """Checks all that it can, then fills the sharded targets, and then the plain ones."""
    in_parts = [(stored, tensor) for stored, tensor in targets if holds_shards(tensor)]
    plain = [(stored, tensor) for stored, tensor in targets if not holds_shards(tensor)]
    sharded = [peeled(tensor) for _, tensor in in_parts]
    outcome, changed = _UNCHANGED, []
    if sharded:
        with ranks.together(_UNCHANGED):
            identity = " ".join(source.identity() for source in by_source(in_parts))
            identity += " ".join(s.key for s, _ in in_parts if isinstance(s.key, str))
        wholes = lambda: (read_whole(stored) for stored, _ in in_parts)
        check_same_values(sharded, identity, wholes, ranks.first_text)
    try:
        with loading(sharded) as changed:
            with ranks.together(""):
                for source, pairs in batches.of(targets):
                    source.check(pairs)
            with ranks.together(""):
                for source, pairs in batches.of(in_parts):
                    source.fill(pairs)
    except (OSError, ValueError, RuntimeError) as error:
        if names := [_native.name_of(t) for t, flag in zip(sharded, changed) if flag]:
            outcome = (
                f"It had begun to overwrite {', '.join(names)}. Those cannot be read until they "
                "are loaded again, and the rest is as it was."
            )
        if not isinstance(error, dist.DistError):
            error.args = (f"{error} {outcome}",)
        raise
    with ranks.together("The sharded tensors are loaded, and the others only in part."):
        for source, pairs in batches.of(plain):
            source.fill(pairs)


def _open_with_extra(
    path: Path, ranks: Ranks, has_optimizer: bool, names: list[str]
) -> tuple[dict[Any, Any], set[KeyPath]]:
    def is_wanted(key: KeyPath) -> bool:
        if key[0] == "extra":
            return key[1] in names
        return key[0] in ("model", "random") or (key[0] == "optimizer" and has_optimizer)

    if (path / VERSION_FILE).exists() and (path / ".metadata").exists():
        return DcpFolder(path).own_tree(ranks, is_wanted)
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    raise ValueError(f"{path} holds no checkpoint from lazyshard.save, so load it without `extra`")


def _extra_load(
    saved: dict[str, Any], extra: MutableMapping[str, Any], name: str, owners: Owners, path: Path
) -> Load:
    value, kind = extra[name], saved["kind"]
    if kind == "value" and not isinstance(value, nn.Module):
        return extras.ValueLoad(saved, extra, name)
    if kind == "model" and isinstance(value, nn.Module):
        return ModelLoad(saved, value, path / f"extra.{name}")
    if kind == "optimizer" and extras.is_optimizer(value):
        return OptimizerLoad(saved, owners, value)
    raise ValueError(
        f"'{name}' is a {type(value).__name__} in `extra`, but {path} has it as "
        f"{'an' if kind == 'optimizer' else 'a'} {kind}. Pass what was saved"
    )


def _find_all(
    path: Path,
    ranks: Ranks,
    module: nn.Module,
    optimizer: torch.optim.Optimizer | None,
    extra: MutableMapping[str, Any] | None,
) -> tuple[list[Load], list[str]]:
    """Also names what cannot be restored at this world size."""
    if extra is None:
        tree, differing = sources.open_tree(path), set[KeyPath]()
    else:
        tree, differing = _open_with_extra(path, ranks, optimizer is not None, list(extra))
    saved_extra, random = (
        ({}, None) if extra is None else (tree.pop("extra", {}), tree.pop("random", None))
    )
    owners = owners_of(module, extras.models_in(extra or {}))
    loads: list[Load] = [ModelLoad(tree, module, path)]
    if optimizer is not None:
        loads.append(OptimizerLoad(tree, owners, optimizer))
    left = []
    for name in sorted(extra or ()):
        assert extra is not None
        if name not in saved_extra:
            raise ValueError(f"{path} has no '{name}' in its `extra`. Leave that name out")
        if ("extra", name, "value") in differing:
            left.append(f"'{name}'")
        else:
            loads.append(_extra_load(saved_extra[name], extra, name, owners, path))
    if ("random", "value") in differing:
        left.append("the random state")
    elif random is not None:
        loads.append(extras.ValueLoad(random, {"": extras.RandomState()}, ""))
    return loads, left


@torch.no_grad()
def load(
    path: str,
    module: nn.Module,
    optimizer: torch.optim.Optimizer | None,
    extra: MutableMapping[str, Any] | None,
) -> None:
    background.wait()
    location = Path(path).expanduser()
    models = [module, *extras.models_in(extra or {}).values()]
    parameters: list[torch.Tensor] = [p for model in models for p in model.parameters()]
    ranks = Ranks(parameters, "lazyshard.load", whole_job=extra is not None)
    with ranks.together(_UNCHANGED):
        if not (
            ranks.is_first or location.exists()
        ):  # The first rank's own error would come first.
            raise FileNotFoundError(
                f"{location} does not exist there, though the first rank has its checkpoint. The "
                "ranks do not share a file system, or were given different paths"
            )
        loads, left = _find_all(location, ranks, module, optimizer, extra)
    if not ranks.are_alike(str(extra if extra is None else sorted(extra))):
        raise ValueError(f"lazyshard: pass the same names in `extra` on every rank. {_UNCHANGED}")

    targets: Targets = []

    def add(stored: Stored, tensor: torch.Tensor) -> torch.Tensor:
        targets.append((stored, tensor))
        return tensor

    with scope_over(parameters), progress.showing(f"loading {path}", ranks.is_first) as advance:
        for part in loads:
            part.allocate(add)
        _read(targets, ranks, _Batches(targets, advance))
        with ranks.together("The weights are loaded, but perhaps not the other state."):
            for part in loads:
                part.finish()
    if left:
        warnings.warn(
            f"lazyshard: {path} was saved at another world size, where each rank had its own of "
            f"{', '.join(left)}. Each rank keeps what it had of those.",
            stacklevel=4,
        )
