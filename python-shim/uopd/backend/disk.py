"""A cache on disk for what the compiler took long to work out, in a folder beside tinygrad's cache.

An entry's key covers the source of the shim and of tinygrad's compiler, and every environment
variable that those read. Each entry is a file that is renamed into place, so nothing waits for a
lock. A cache that is damaged, full or out of reach costs only time.
"""

from __future__ import annotations

import contextlib
import functools
import gzip
import hashlib
import os
import pickle
import re
import tempfile
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import tinygrad
from tinygrad.helpers import CACHEDB, CACHELEVEL, DEBUG, VIZ, round_up

from uopd.backend.settings import switched_off

FOLDER = Path(f"{CACHEDB}.uopd")
MOST_BYTES, BLOCK_BYTES = 1 << 30, 4096  # a file takes whole blocks
COMPILER = "codegen", "uop", "schedule", "mixin", "dtype.py", "renderer/__init__.py"
DAMAGE = OSError, zlib.error, pickle.PickleError, EOFError, ValueError, TypeError

Result = TypeVar("Result")


@functools.cache
def fingerprint() -> bytes:
    """Returns a hash of the compiler's source and of the environment variables that it reads."""
    roots = Path(__file__).parent, *(Path(tinygrad.__file__).parent / each for each in COMPILER)
    files = (file for root in roots for file in (sorted(root.rglob("*.py")) or [root]))
    source = b"".join(file.read_bytes() for file in files)
    names = sorted(set(re.findall(rb'getenv\("(\w+)"', source)))
    return hashlib.sha256(source + repr([*map(os.getenvb, names)]).encode()).digest()


def is_in_use() -> bool:
    """DEBUG=3 and VIZ bypass the cache, to show the compiler at work."""
    return not ("cache" in switched_off() or not CACHELEVEL or DEBUG >= 3 or VIZ)


def entry_of(key: tuple[object, ...]) -> Path | None:
    """Returns the file for a key, which must cover all that the result depends on beyond the
    fingerprint."""
    if not is_in_use():
        return None
    with contextlib.suppress(*DAMAGE):
        return FOLDER / hashlib.sha256(fingerprint() + repr(key).encode()).hexdigest()
    return None


def kept(key: tuple[object, ...], make: Callable[[], Result]) -> Result:
    """Returns what `make` returns, from the cache if it is there."""
    entry = entry_of(key)
    found = read(entry)
    return found[0] if found else made_for(entry, make)


def read(entry: Path | None) -> list[Any]:
    """Returns a list of the entry's result, which is empty if there is none."""
    found = []
    with contextlib.suppress(*DAMAGE):
        if entry:
            found.append(pickle.loads(gzip.decompress(entry.read_bytes())))  # gzip checks a CRC
            os.utime(entry)
    return found


def made_for(entry: Path | None, make: Callable[[], Result], least_seconds: float = 0) -> Result:
    """Returns what `make` does, and keeps it unless it was quicker than `least_seconds`."""
    start = time.perf_counter()
    result = make()
    if entry and time.perf_counter() - start >= least_seconds:
        with contextlib.suppress(RecursionError, AttributeError, *DAMAGE):
            write(entry, gzip.compress(pickle.dumps(result), 1))
    return result


def write(entry: Path, data: bytes) -> None:
    """No process knows what others have written. So each entry's name draws a lot, by which the
    folder is trimmed about once for each sixteenth of the limit that is written."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=FOLDER) as private:
        draft = Path(private, entry.name)
        draft.write_bytes(data)
        draft.replace(entry)
    if int(entry.name, 16) % (MOST_BYTES // 16) < round_up(len(data), BLOCK_BYTES):
        trim()


def trim() -> None:
    """Keeps the entries that were used last, in up to three quarters of the limit."""
    entries = []
    for each in os.scandir(FOLDER):
        with contextlib.suppress(OSError):  # another process may be trimming too
            status = each.stat()
            entries.append((status.st_mtime_ns, round_up(status.st_size, BLOCK_BYTES), each.path))
    room = MOST_BYTES * 3 // 4
    for _, size, path in sorted(entries, reverse=True):
        room -= size
        if room < 0:
            with contextlib.suppress(OSError):
                os.unlink(path)
