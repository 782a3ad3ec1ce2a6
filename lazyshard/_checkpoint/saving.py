"""`save`. docs/checkpoints.md gives the format.

Each rank writes a DCP checkpoint of its own boxes into a staging folder. The first rank then moves
the data files in under names that no earlier save has used, and replaces `.metadata` with the
merged one. That one rename is the switch from the old checkpoint to the new.
"""

import contextlib
import dataclasses
import fcntl
import json
import os
import pickle
import shutil
import uuid
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from lazyshard import _compat, _native
from lazyshard._checkpoint import checksums, dcp_folder, packed
from lazyshard._checkpoint.agreement import Ranks
from lazyshard._checkpoint.boxes import boxes_of, has_boxes
from lazyshard._checkpoint.optimizers import state_by_name
from lazyshard._checkpoint.placements import is_first_copy
from lazyshard._checkpoint.protocol import as_parts
from lazyshard._checkpoint.stored import reason_of
from lazyshard._core import groups, names
from lazyshard._core.parameter_groups import states_of
from lazyshard._core.tensor import full_tensor, is_lazy, is_sharded
from lazyshard._core.wrappers import peeled, rebuilt
from lazyshard._module import registry

_STAGING = ".lazyshard-staging-"
_SUMS = "checksums.json"
_UNCHANGED = "Any earlier checkpoint at that path is as it was."


class _OwnPart(dcp.DefaultSavePlanner):
    """Plans this rank's boxes, and on the first rank all that is not sharded."""

    def __init__(self, ranks: Ranks) -> None:
        super().__init__()
        self._ranks = ranks

    def create_local_plan(self) -> dcp.SavePlan:
        plan = super().create_local_plan()
        is_own = lambda item: item.type.name == "SHARD" and all(item.tensor_data.size)
        items = [item for item in plan.items if self._ranks.is_first or is_own(item)]
        self.plan = dataclasses.replace(plan, items=items)
        return self.plan


def _as_saved(value: Any, ranks: Ranks) -> Any:
    if isinstance(value, dict):
        return {key: _as_saved(item, ranks) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_saved(item, ranks) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    local = peeled(value)
    if is_sharded(local) and _native.is_private(local):  # The ranks have just compared it.
        raise ValueError(
            f"the ranks hold different values of {_native.name_of(local)}. Broadcast or all-reduce "
            "it first, or let each rank keep its own with torch.save"
        )
    writes = ranks.writes(local) if is_sharded(local) else True
    if _compat.is_dtensor(value):
        if writes is None or not has_boxes(value):
            value, writes = rebuilt(value, full_tensor), True
        writes = writes and is_first_copy(value)
    elif writes is None or not has_boxes(value):
        return local
    return as_parts(value.shape, value.dtype, boxes_of(value) if writes else [])


def _keys_of(state: dict[str, Any]) -> str:
    keys = [*state["model"], *map(str, state.get("optimizer", {}).get("state", ()))]
    return str(zlib.crc32(" ".join(sorted(keys)).encode(errors="backslashreplace")))


def _state_of(module: nn.Module, optimizer: torch.optim.Optimizer | None) -> dict[str, Any]:
    entries = module.state_dict()
    if sharding := registry.sharding_of(module):
        sharding.policy.blanks.check_among(entries.values())
    entries = packed.flattened(entries)
    state = {"model": {bare: entries[name] for name, bare in names.canonical(entries).items()}}
    if optimizer is not None:
        state["optimizer"] = state_by_name(module, optimizer)
    return state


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
        f"{ranks.first_text(name)}. Let each rank keep its own with torch.save. {_UNCHANGED}"
    )


def _write_durably(path: Path, data: bytes) -> None:
    with open(path, "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[int]:
    """So that two jobs that save to one path do not delete each other's files."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Not every file system has locks.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield descriptor
    finally:
        os.close(descriptor)


def _sync(descriptor: int) -> None:
    with contextlib.suppress(OSError):  # Nor can every one sync a folder.
        os.fsync(descriptor)


def _move_in(part: Path, folder: Path, token: str) -> Any:
    """Moves one rank's data files into `folder`, and returns its metadata with their new names."""
    if not (part / ".metadata").exists():
        raise FileNotFoundError(
            f"what rank {part.name} wrote is not in {part.parent}. Save to a folder that every "
            "rank sees"
        )
    metadata = dcp.FileSystemReader(part).read_metadata()
    rename = lambda name: f"__{part.name}_{Path(name).stem.rpartition('_')[2]}.{token}.distcp"
    for file in part.glob("*.distcp"):
        file.rename(folder / rename(file.name))
    _compat.rename_stored_files(metadata, rename)
    return metadata


def _merge(merged: Any, sums: dict[str, int], other: Any, its_sums: dict[str, int]) -> None:
    """A piece that several groups of ranks have is kept once."""
    for piece, place in other.storage_data.items():
        name = checksums.name_of(piece)
        if sums.setdefault(name, its_sums[name]) != its_sums[name]:
            raise ValueError(
                f"'{piece.fqn}' differs between the groups that it is sharded over. If each has a "
                "part of it, as with experts, make it a DTensor. If not, broadcast it first"
            )
        merged.storage_data.setdefault(piece, place)
    for key, entry in other.state_dict_metadata.items():
        if (known := merged.state_dict_metadata.setdefault(key, entry)) is not entry:
            offsets = {chunk.offsets for chunk in known.chunks}
            known.chunks.extend(chunk for chunk in entry.chunks if chunk.offsets not in offsets)


def _commit(staging: Path, row: list[int]) -> None:
    folder, token = staging.parent, staging.name.removeprefix(_STAGING)
    writers = sorted({*row, *(int(part.name) for part in staging.iterdir())})
    parts = [staging / str(rank) for rank in writers]
    with _locked(folder) as descriptor:
        try:
            read = lambda part: json.loads((part / _SUMS).read_bytes())
            (merged, sums), *others = ((_move_in(p, folder, token), read(p)) for p in parts)
            for other in others:
                _merge(merged, sums, *other)
            merged.storage_meta = dataclasses.replace(merged.storage_meta, checkpoint_id=None)
            dcp_folder.check_complete(folder, merged)
            index = pickle.dumps(merged)
            version = json.dumps({"format": dcp_folder.FORMAT}).encode()
            _write_durably(staging / dcp_folder.VERSION_FILE, version)
            _write_durably(staging / ".metadata", index)
            _write_durably(folder / checksums.file_name(token), checksums.encode(sums, index))
            (staging / dcp_folder.VERSION_FILE).replace(folder / dcp_folder.VERSION_FILE)
            _sync(descriptor)
        except BaseException:
            for file in folder.glob(f"*.{token}.*"):
                file.unlink()
            raise
        (staging / ".metadata").replace(folder / ".metadata")
        _sync(descriptor)
        for file in [*folder.glob("*.distcp"), *folder.glob(checksums.file_name("?" * len(token)))]:
            if f".{token}." not in file.name:
                with contextlib.suppress(OSError):  # The save has succeeded.
                    file.unlink()


def save(path: str, module: nn.Module, optimizer: torch.optim.Optimizer | None) -> None:
    folder = Path(path).expanduser()
    ranks = Ranks(module, "lazyshard.save", whole_job=True)
    if optimizer is not None:
        _check_whole_state(optimizer, ranks)
    staging = folder / (_STAGING + ranks.first_text(uuid.uuid4().hex[:12]))
    try:
        with ranks.together(_UNCHANGED):
            state = _as_saved(_state_of(module, optimizer), ranks)
            if ranks.is_first:
                folder.mkdir(parents=True, exist_ok=True)
                for abandoned in folder.glob(f"{_STAGING}*"):
                    shutil.rmtree(abandoned, ignore_errors=True)
        if ranks.has_several_axes and not ranks.are_alike(_keys_of(state)):
            raise ValueError(
                "lazyshard: the ranks' models or optimizers have different keys. Give each rank's "
                "experts the same names and make them DTensors, or save with "
                f"torch.distributed.checkpoint. {_UNCHANGED}"
            )
        with ranks.together(_UNCHANGED), warnings.catch_warnings(), _compat.Unobserved():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            if ranks.may_write:
                part = staging / str(groups.global_rank())
                writer = dcp.FileSystemWriter(part)
                try:
                    dcp.save(state, storage_writer=writer, planner=_OwnPart(ranks), no_dist=True)
                except dcp.CheckpointException as error:
                    raise OSError(f"cannot write to {folder}: {reason_of(error)}") from error
                sums = checksums.compute(part, dcp_folder.read_metadata(part))
                (part / _SUMS).write_text(json.dumps(sums))
        with ranks.together(_UNCHANGED):
            if ranks.is_first:
                _commit(staging, ranks.row())
                shutil.rmtree(staging, ignore_errors=True)
    except BaseException:
        if ranks.is_first:
            shutil.rmtree(staging, ignore_errors=True)
        raise
