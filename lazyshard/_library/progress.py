"""A progress bar on standard error."""

import sys
import threading
import time

_WIDTH = 30


class Progress:
    """On a terminal its clock ticks, since one step can take a minute. A log gets a line a step.

    Work that takes less than `delay` seconds shows nothing.
    """

    def __init__(self, title: str, delay: float = 0) -> None:
        self._title, self._delay, self._share = title, delay, 0.0
        self._start = time.monotonic()
        self._on_terminal = sys.stderr.isatty()
        self._is_shown = False
        self._ended = threading.Event()
        self._clock = threading.Thread(target=self._tick, daemon=True)

    def __enter__(self) -> "Progress":
        if not self._delay:
            self._show()
        self._clock.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._clock.join()
        if self._on_terminal and self._is_shown:
            sys.stderr.write("\n")

    def advance(self, share: float) -> None:
        """Says what share of the work is done."""
        if share > self._share:
            self._share = share
            if self._is_shown:
                self._draw()

    def _show(self) -> None:
        sys.stderr.write(f"lazyshard: {self._title}\n")
        self._is_shown = True
        self._draw()

    def _tick(self) -> None:
        if self._delay and not self._ended.wait(self._delay):
            self._show()
        while self._on_terminal and not self._ended.wait(1):
            self._draw()

    def _draw(self) -> None:
        bar = "#" * round(self._share * _WIDTH)
        line = f"[{bar:{_WIDTH}}] {self._share:4.0%} {time.monotonic() - self._start:4.0f} s"
        sys.stderr.write(f"\r{line}" if self._on_terminal else f"{line}\n")
        sys.stderr.flush()
