"""Makes a step of saving or loading fail on every rank if it fails on one."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from lazyshard import _native
from lazyshard._core import groups
from lazyshard._core.tensor import is_sharded

_KINDS = FileNotFoundError, OSError, ValueError, RuntimeError


def root_cause(error: BaseException) -> BaseException:
    from torch.distributed.checkpoint import CheckpointException

    while isinstance(error, CheckpointException):
        error = next(iter(error.failures.values()))[0]
    return error


def identity_of_file(path: Path) -> str:
    status = path.stat()
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns}"


def check_same_values(
    sharded: list[torch.Tensor], source: str, read_wholes: Callable[[], Iterable[torch.Tensor]]
) -> None:
    """Collective. Raises unless the ranks are about to load the same values into `sharded`.

    Equal `source` texts prove that. Otherwise each rank reads the tensors whole, to compare them.
    """
    first_text = lambda text: _native.first_text(sharded[0], "a load", text)
    if not first_text("differs" if first_text(source) != source else ""):
        return
    prints, rank = [], groups.global_rank()
    try:
        prints = [str(_native.fingerprint(whole)) for whole in read_wholes()]
        problem = ""
    except BaseException as error:
        if not isinstance(cause := root_cause(error), Exception):
            raise
        problem = f"rank {rank} cannot read its checkpoint: {str(cause)[:500]}"
    leader, *firsts = first_text(" ".join([str(rank), *prints])).split()
    for tensor, first, own in zip(sharded, firsts, prints):
        if first != own and not problem:
            problem = (
                f"ranks {leader} and {rank} are loading different checkpoints, which differ in "
                f"{_native.name_of(tensor)}. Broadcast the path from one rank"
            )
    if problem := first_text(problem.encode(errors="backslashreplace").decode()):
        raise ValueError(f"lazyshard: {problem}. Nothing has been changed.")


class Ranks:
    """Those that a model is sharded over. For a plain model, this rank alone or the whole job."""

    def __init__(self, module: nn.Module, function: str, whole_job: bool) -> None:
        self._function = function
        self._anchor = next((p for p in module.parameters() if is_sharded(p)), None)
        self._whole_job = whole_job and dist.is_initialized()
        if self._anchor is None:
            self.is_first = self.in_first_row = not self._whole_job or dist.get_rank() == 0
        else:
            self.is_first = _native.is_first_rank(self._anchor)
            first = self.first_text(str(groups.global_rank()) if self.is_first else "")
            self.in_first_row = int(first) in _native.row_of(self._anchor)

    def row(self) -> list[int]:
        """The ranks that split each tensor with this one."""
        if self._anchor is None:
            return [groups.global_rank()]
        return list(_native.row_of(self._anchor))

    def first_text(self, text: str) -> str:
        """Collective. The text of the lowest rank that has one."""
        if self._anchor is not None:
            escaped = text.encode(errors="backslashreplace").decode()
            return str(_native.first_text(self._anchor, self._function, escaped))
        texts = [text] * (dist.get_world_size() if self._whole_job else 1)
        if self._whole_job:
            dist.all_gather_object(texts, text)
        return next(filter(None, texts), "")

    @contextlib.contextmanager
    def together(self, outcome: str) -> Iterator[None]:
        """Collective. `outcome` is a sentence on what a failure leaves behind."""
        cause, text = None, ""
        try:
            yield
        except dist.DistError:
            raise
        except BaseException as error:  # As DCP's own errors are.
            cause = root_cause(error)
            if not isinstance(cause, Exception):
                raise cause from None
            kind = next((i for i, kind in enumerate(_KINDS) if isinstance(cause, kind)), -1)
            reason = str(cause).removeprefix("lazyshard: ").rstrip(".")
            reason = reason if len(reason) < 800 else f"{reason[:500]} ... {reason[-200:]}"
            text = f"{kind} {self._function} failed on rank {groups.global_rank()}: {reason}."
        if text := self.first_text(text):
            kind_text, _, message = text.partition(" ")
            raise _KINDS[int(kind_text)](f"lazyshard: {message} {outcome}".rstrip()) from cause
