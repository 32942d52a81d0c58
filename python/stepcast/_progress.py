"""The line that shows long work."""

import sys
import time
from collections.abc import Callable
from typing import TypeAlias

Progress: TypeAlias = Callable[[str, int, int], object] | bool
"""Takes a label, the count so far and the total (0 if unknown). True draws a line, and False nothing."""

_FIRST_DELAY_SECONDS = 0.4


def _is_watched() -> bool:
    stream = sys.stderr
    return stream is not None and (stream.isatty() or type(stream).__module__.startswith("ipykernel"))


class ProgressLine:
    """Hands progress to the user's function, or draws it in a terminal or a notebook until `clear`."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._first_draw = time.monotonic() + _FIRST_DELAY_SECONDS
        self._width = 0

    def update(self, label: str, done: int, total: int) -> None:
        if callable(self._progress):
            self._progress(label, done, total)
        elif self._progress and time.monotonic() >= self._first_draw and _is_watched():
            self._draw(f"{label}: {done:,}" + (f" of {total:,}" if total else ""))

    def clear(self) -> None:
        if self._width:
            self._draw("")

    def _draw(self, line: str) -> None:
        # Notebooks know the carriage return, but not the sequence that clears a line.
        print(line.ljust(self._width), end="\r", file=sys.stderr, flush=True)
        self._width = len(line)
