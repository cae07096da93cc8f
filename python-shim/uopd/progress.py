"""Says on a terminal what a long wait is for."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import threading
import time
from collections.abc import Iterator

QUIET_SECONDS = 2.0  # a shorter wait shows nothing
REDRAW_SECONDS = 0.5
TELL_SECONDS = 3.0  # between lines about the daemon
CLEAR_LINE = "\r\x1b[K"

_open: list[Wait] = []  # the outermost first


class Wait:
    """Whoever waits may count how much of its `total` is `done`."""

    def __init__(self, what: str, total: int = 0) -> None:
        self.what, self.total, self.done = what, total, 0
        self.detail, self.detail_at = "", 0.0

    def __str__(self) -> str:
        is_fresh = self.detail and time.monotonic() < self.detail_at + 1.5 * TELL_SECONDS
        count = f" ({self.done} of {self.total})" if self.total else ""
        return self.what + count + (f": {self.detail}" if is_fresh else "")


@contextlib.contextmanager
def waiting(what: str, total: int = 0) -> Iterator[Wait]:
    """Surrounds a wait. One within another is shown after it, on the same line."""
    wait, ended = Wait(what, total), threading.Event()
    draws = not _open and is_watched()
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


def tell(text: str) -> None:
    """Tells of a wait whose end no one will announce. That takes a whole line, unless it lies
    within another wait."""
    if _open:
        _open[-1].detail, _open[-1].detail_at = text, time.monotonic()
    else:
        print(f"uopd: {text}", file=sys.stderr, flush=True)


def printable(text: str) -> str:
    """Keeps a file's or a model's text from steering the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", text)


def is_watched() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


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
