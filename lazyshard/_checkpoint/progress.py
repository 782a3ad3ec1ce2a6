"""What the first rank shows of a long save or load."""

import contextlib
from collections.abc import Callable, Iterator

from lazyshard._library.progress import Progress

Advance = Callable[[float], None]  # Takes the share that is done.

DELAY = 5.0  # Seconds.
STEPS = 10


@contextlib.contextmanager
def showing(title: str, is_first: bool) -> Iterator[Advance]:
    if not is_first:
        yield lambda share: None
        return
    with Progress(title, DELAY) as progress:
        yield lambda share: progress.advance(int(share * STEPS) / STEPS)
        progress.advance(1)
