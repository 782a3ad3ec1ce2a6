"""How the threads of a background save meet. The ranks' usual ways keep one order with training."""

import contextlib
import functools
import time
from typing import Any, cast

import torch.distributed as dist

from lazyshard import _native
from lazyshard._checkpoint.agreement import Meeting, Ranks

_LONGEST_PAUSE = 0.2  # Seconds between two looks at the store.
_FAREWELL = 5.0  # Seconds.


class Aside(Meeting):
    """Over the control channel."""

    def __init__(self, ranks: Ranks, token: str) -> None:
        super().__init__("lazyshard.save")
        self._series = int(token, 16)
        self.is_first, self._grids, self._row = ranks.is_first, ranks.grids, ranks.members()

    def members(self) -> list[int]:
        return self._row

    def first_text(self, text: str) -> str:
        text = text.encode(errors="backslashreplace")[:4000].decode(errors="ignore")
        for grid in self._grids:
            text = _native.first_text_aside(grid, self._series, text)
        return text

    def leave(self) -> None:
        """Call it last."""


class _InStore(Aside):
    """Through the job's store, for ranks that only a process group joins."""

    def __init__(self, ranks: Ranks, token: str) -> None:
        super().__init__(ranks, token)
        self._rounds = 0
        assert dist.group.WORLD is not None
        store = dist.group.WORLD.get_group_store()
        self._store = cast(Any, dist.PrefixStore(f"lazyshard save {token}", store))
        self._store.append("members", f"{self.rank} ")
        self._store.check(["members"])  # An append alone waits for no answer.
        ranks.first_text("")

    @functools.cached_property
    def _members(self) -> list[int]:
        return sorted(map(int, self._store.get("members").split()))

    def members(self) -> list[int]:
        return self._members

    def _arrive(self, name: str) -> None:
        if self._store.add(f"{name} count", 1) == len(self._members):
            self._store.set(name, "")

    def _await(self, name: str, seconds: float) -> bool:
        """The store's own wait would keep the program from using it."""
        pause, deadline = 0.001, time.monotonic() + seconds
        while not self._store.check([name]):
            for grid in self._grids:
                _native.check_for_losses(grid)
            if time.monotonic() > deadline:
                return False
            time.sleep(pause := min(1.5 * pause, _LONGEST_PAUSE))
        return True

    def first_text(self, text: str) -> str:
        self._rounds += 1
        name = str(self._rounds)
        if text:
            self._store.set(
                f"{name} of {self.rank}", text.encode(errors="backslashreplace").decode()
            )
            self._store.append(f"{name} speakers", f"{self.rank} ")
        self._arrive(name)
        if not self._await(name, seconds := self._store.timeout.total_seconds()):
            raise dist.DistError(
                f"lazyshard: rank {self.rank} has waited {seconds:.0f} s for the other ranks' "
                "parts of a background save. Check the disk, or give init_process_group a longer "
                "timeout."
            )
        if not self._store.check([f"{name} speakers"]):
            return ""
        speaker = min(map(int, self._store.get(f"{name} speakers").split()))
        return self._store.get(f"{name} of {speaker}").decode()

    def leave(self) -> None:
        """The store may live in the first rank, which must not exit until all know the outcome."""
        with contextlib.suppress(dist.DistError):
            self._arrive("left")
            if self.is_first:
                self._await("left", _FAREWELL)


def meeting_of(ranks: Ranks, token: str) -> Aside:
    """Collective."""
    return (_InStore if ranks.needs_groups else Aside)(ranks, token)
