"""Replaces the checkpoint in a folder, all or nothing. docs/checkpoints.md gives the format.

Each rank writes a DCP checkpoint of its own part into a staging folder. The first rank then moves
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
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp

from lazyshard import _compat
from lazyshard._checkpoint import checksums, dcp_folder
from lazyshard._checkpoint.agreement import Meeting
from lazyshard._checkpoint.progress import Advance
from lazyshard._checkpoint.snapshot import Snapshot
from lazyshard._checkpoint.stored import reason_of

UNCHANGED = "Any earlier checkpoint at that path is as it was."
_STAGING = ".lazyshard-staging-"
_SUMS = "checksums.json"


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
        with contextlib.suppress(OSError):  # A child that was forked meanwhile would keep it.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _sync(descriptor: int) -> None:
    with contextlib.suppress(OSError):  # Nor can every one sync a folder.
        os.fsync(descriptor)


def _move_in(part: Path, folder: Path, token: str) -> Any:
    """Moves one rank's data files into `folder`, and returns its metadata with their new names."""
    metadata = dcp.FileSystemReader(part).read_metadata()
    rename = lambda name: f"__{part.name}_{Path(name).stem.rpartition('_')[2]}.{token}.distcp"
    for file in part.glob("*.distcp") if metadata.storage_data else ():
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
    merged.planner_data |= other.planner_data
    for key, entry in other.state_dict_metadata.items():
        if (known := merged.state_dict_metadata.setdefault(key, entry)) is not entry:
            offsets = {chunk.offsets for chunk in known.chunks}
            known.chunks.extend(chunk for chunk in entry.chunks if chunk.offsets not in offsets)


def _commit(staging: Path, known_writers: list[int]) -> None:
    folder, token = staging.parent, staging.name.removeprefix(_STAGING)
    writers = sorted({*known_writers, *(int(part.name) for part in staging.iterdir())})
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


@contextlib.contextmanager
def _writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:  # torch.save raises the second.
        raise OSError(f"cannot write to {folder}: {reason_of(error)}") from error


def _check_is_shared(staging: Path) -> None:
    """By making what the first rank has made. A mere look may be answered from a stale cache."""
    with _writing_to(staging.parent):
        staging.parent.mkdir(parents=True, exist_ok=True)
        try:
            staging.mkdir()
        except FileExistsError:
            return
    staging.rmdir()
    raise FileNotFoundError(
        f"its {staging.parent} is not the folder that the first rank saves to. The ranks do not "
        "share a file system, or were given different paths. Save to a folder that every rank sees"
    )


def replace(folder: Path, token: str, snapshot: Snapshot, ranks: Meeting, advance: Advance) -> None:
    """Collective. `token` is new, and the same on every rank."""
    staging = folder / (_STAGING + token)
    try:
        with ranks.together(UNCHANGED), _writing_to(folder):
            if ranks.is_first:
                for abandoned in folder.glob(f"{_STAGING}*"):
                    shutil.rmtree(abandoned, ignore_errors=True)
                staging.mkdir(parents=True)
        with ranks.together(UNCHANGED):
            if not ranks.is_first:
                _check_is_shared(staging)
        with ranks.together(UNCHANGED), _writing_to(folder), _compat.Unobserved():
            (part := staging / str(ranks.rank)).mkdir()
            metadata = snapshot.write(part, advance)
            (part / _SUMS).write_text(json.dumps(checksums.compute(part, metadata)))
        with ranks.together(UNCHANGED):
            if ranks.is_first:
                with _writing_to(folder):
                    _commit(staging, ranks.members())
                shutil.rmtree(staging, ignore_errors=True)
    except BaseException:
        if ranks.is_first:
            shutil.rmtree(staging, ignore_errors=True)
        raise
