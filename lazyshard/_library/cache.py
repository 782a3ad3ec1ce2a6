"""The folder of compiled libraries, which any number of processes may use at once.

An entry is built elsewhere and renamed into place, so one that exists is whole and needs no lock.
"""

import contextlib
import glob
import os
import shutil
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from lazyshard._library.target import BuildError, Target

# Compiles in the first folder, installs into the second, and writes its output to the file.
Build = Callable[[Target, Path, Path, Path], None]


def _folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    chosen = os.environ.get("LAZYSHARD_CACHE") or os.path.join(caches, "lazyshard")
    return Path(os.path.abspath(os.path.expanduser(chosen)))


def _entry(target: Target) -> Path:
    return _folder() / f"{target.key}-{f'cuda{target.toolkit}' if target.toolkit else 'plain'}"


def _find(target: Target) -> Path | None:
    # A compute node often lacks the toolkit of the node that compiled, and does not need it.
    richer = [] if target.toolkit else sorted(_folder().glob(f"{target.key}-cuda*"), reverse=True)
    return next((entry for entry in (*richer, _entry(target)) if entry.is_dir()), None)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The kernel drops this kind of lock when its process dies, so none is ever stale."""
    import fcntl  # Other systems lack it, and are refused before they come here.

    with open(path, "ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            sys.stderr.write("lazyshard: waiting for another process, which is compiling.\n")
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _publish(target: Target, build: Build, replace: bool) -> Path:
    entry = _entry(target)
    # Some file systems lock within one host only, so another host's work may still be live.
    mark = f"{target.key}.{socket.gethostname()}.unfinished-"
    for abandoned in entry.parent.glob(f"{glob.escape(mark)}*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    with tempfile.TemporaryDirectory("", mark, entry.parent, ignore_cleanup_errors=True) as work:
        installed = Path(work, "installed")
        build(target, Path(work, "build"), installed, entry.parent / f"{target.key}.log")
        if replace and (earlier := _find(target)):
            earlier.rename(Path(work, "earlier"))
        try:
            installed.rename(entry)
        except OSError:
            if not entry.is_dir():  # Or that other host was quicker.
                raise
    return entry


def find_or_build(target: Target, build: Build, again: bool = False) -> Path:
    try:
        if not again and (entry := _find(target)):
            return entry
        _folder().mkdir(parents=True, exist_ok=True)
        with _locked(_folder() / f"{target.key}.lock"):
            return (None if again else _find(target)) or _publish(target, build, again)
    except OSError as error:
        raise BuildError(
            f"cannot compile into {_folder()} ({error}). Set LAZYSHARD_CACHE to a folder that you "
            "can write to, on a disk with room and with file locks."
        ) from None
