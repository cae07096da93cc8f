"""Says on a terminal what a long wait is for."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator

QUIET_SECONDS = 2.0  # a shorter wait shows nothing
REDRAW_SECONDS = 0.5
CLEAR_LINE = "\r\x1b[K"

_open: list[Wait] = []  # the outermost first


class Wait:
    """What is waited for may be changed meanwhile, as may how much of it is `done`."""

    def __init__(self, what: str, total: int = 0) -> None:
        self.what, self.total, self.done = what, total, 0

    def __str__(self) -> str:
        return f"{self.what} ({self.done} of {self.total})" if self.total else self.what


@contextlib.contextmanager
def waiting(what: str, total: int = 0) -> Iterator[Wait]:
    """Surrounds a wait. One within another is shown after it, on the same line."""
    wait, ended = Wait(what, total), threading.Event()
    draws = not _open and sys.stderr is not None and sys.stderr.isatty()
    drawer = threading.Thread(target=_draw, args=(ended,), daemon=True)
    _open.append(wait)
    if draws:
        drawer.start()
    try:
        yield wait
    finally:
        _open.remove(wait)
        ended.set()
        if draws:
            drawer.join()


def _draw(ended: threading.Event) -> None:
    began = time.monotonic()
    if ended.wait(QUIET_SECONDS):
        return
    while True:
        line = f"uopd: {time.monotonic() - began:.0f} s: {': '.join(map(str, _open))}"
        width = os.get_terminal_size(sys.stderr.fileno()).columns or len(line) + 1
        print(CLEAR_LINE + line[: width - 1], end="", file=sys.stderr, flush=True)
        if ended.wait(REDRAW_SECONDS):
            print(CLEAR_LINE, end="", file=sys.stderr, flush=True)
            return
