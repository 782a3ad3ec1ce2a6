"""`save`: finds and checks the state, takes a snapshot of it, and has that written."""

import contextlib
import uuid
import zlib
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lazyshard import _compat, _native
from lazyshard._checkpoint import aside, background, packed, progress, staging
from lazyshard._checkpoint import extra as extras
from lazyshard._checkpoint.agreement import Ranks
from lazyshard._checkpoint.optimizers import owners_of, state_by_name
from lazyshard._checkpoint.snapshot import Snapshot
from lazyshard._checkpoint.staging import UNCHANGED
from lazyshard._core import names
from lazyshard._core.parameter_groups import states_of
from lazyshard._core.tensor import is_lazy, is_sharded
from lazyshard._module import registry


def _entries_of(module: nn.Module) -> dict[str, Any]:
    entries = module.state_dict()
    if sharding := registry.sharding_of(module):
        sharding.policy.blanks.check_among(entries.values())
    entries = packed.flattened(entries)
    return {bare: entries[name] for name, bare in names.canonical(entries).items()}


def _state_of(
    module: nn.Module, optimizer: torch.optim.Optimizer | None, extra: Mapping[str, Any] | None
) -> dict[str, Any]:
    owners = owners_of(module, extras.models_in(extra or {}))

    def node_of(value: Any) -> dict[str, Any]:
        if isinstance(value, nn.Module):
            return {"model": _entries_of(value), "kind": "model"}
        if extras.is_optimizer(value) and extras.goes_by_name(value, owners.values()):
            return {"optimizer": state_by_name(owners, value), "kind": "optimizer"}
        return extras.described(value) | {"kind": "value"}

    state = {"model": _entries_of(module)}
    if optimizer is not None:
        state["optimizer"] = state_by_name(owners, optimizer)
    if extra is not None:
        state["extra"] = {name: node_of(value) for name, value in sorted(extra.items())}
        state["random"] = extras.described(extras.RandomState())
    return state


def _keys_of(state: dict[str, Any]) -> str:
    keys = [*state["model"], *map(str, state.get("optimizer", {}).get("state", ()))]
    return str(zlib.crc32(" ".join(sorted(keys)).encode(errors="backslashreplace")))


def _check_whole_state(optimizer: torch.optim.Optimizer, ranks: Ranks) -> None:
    """Collective. State that stayed whole beside a sharded parameter may be each rank's own."""
    parameters, states, owners = states_of(optimizer)
    whole = [
        (parameters[owner], state)
        for owner, state in zip(owners, states)
        if is_sharded(parameters[owner])
        and not is_lazy(state)
        and _compat.has_own_storage(state)
        and state.dim() > 0
    ]
    prints = [_native.fingerprint(state) for _, state in whole]
    if ranks.are_alike(str(hash(tuple(prints)))):
        return
    for index in range(int(ranks.first_text(str(len(whole) or "")))):
        name = _native.name_of(whole[index][0]) if index < len(whole) else ""
        if not ranks.are_alike(str(prints[index : index + 1])):
            break
    raise ValueError(
        f"lazyshard: the ranks hold different values of the optimizer's state for "
        f"{ranks.first_text(name)}. Let each rank keep its own with torch.save. {UNCHANGED}"
    )


def save(
    path: str,
    module: nn.Module,
    optimizer: torch.optim.Optimizer | None,
    extra: Mapping[str, Any] | None,
    in_background: bool,
) -> Future[None] | None:
    folder, title = Path(path).expanduser().absolute(), f"saving {path}"
    models = [module, *extras.models_in(extra or {}).values()]
    ranks = Ranks([p for model in models for p in model.parameters()], "lazyshard.save", True)
    background.raise_unseen_failure(ranks)
    call = f"extra={extra if extra is None else sorted(extra)}, background={in_background}"
    token, _, first_call = ranks.first_text(f"{uuid.uuid4().hex[:12]} {call}").partition(" ")
    with ranks.together(UNCHANGED):
        if call != first_call:
            raise ValueError(f"it has {call}, but the first rank {first_call}. Pass the same")
    further = [value for _, value in sorted((extra or {}).items()) if extras.is_optimizer(value)]
    for each in further if optimizer is None else [optimizer, *further]:
        _check_whole_state(each, ranks)
    with contextlib.ExitStack() as cleanup:
        with ranks.together(UNCHANGED):
            state = _state_of(module, optimizer, extra)
            with _compat.Unobserved():
                snapshot = Snapshot(state, ranks, is_lasting=in_background)
                cleanup.callback(snapshot.close)
                snapshot.take(has_extra=extra is not None)
        if ranks.has_several_axes and not ranks.are_alike(_keys_of(state)):
            raise ValueError(
                "lazyshard: the ranks' models or optimizers have different keys. Give each rank's "
                "experts the same names and make them DTensors, or save with "
                f"torch.distributed.checkpoint. {UNCHANGED}"
            )
        with ranks.together(UNCHANGED), _compat.Unobserved():
            snapshot.keep_own(has_extra=extra is not None)
        if not in_background:
            with progress.showing(title, ranks.is_first) as advance:
                staging.replace(folder, token, snapshot, ranks, advance)
            return None
        meeting = aside.meeting_of(ranks, token)
        cleanup.callback(meeting.leave)
        afterwards = cleanup.pop_all()

    def write(advance: progress.Advance) -> None:
        with afterwards:
            staging.replace(folder, token, snapshot, meeting, advance)

    return background.start(title, ranks.is_first, write)
