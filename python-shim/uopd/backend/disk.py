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
from typing import TypeVar

import tinygrad
from tinygrad.helpers import CACHEDB, CACHELEVEL, DEBUG, VIZ

from uopd.backend.settings import switched_off

FOLDER = Path(f"{CACHEDB}.uopd")
WORTH_SECONDS = 0.01  # anything quicker is made again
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


def kept(key: tuple[object, ...], make: Callable[[], Result]) -> Result:
    """Returns what `make` returns, from the cache if it is there. `key` must cover all that `make`
    depends on beyond the fingerprint. DEBUG=3 and VIZ bypass the cache, to show the compiler at
    work."""
    if "cache" in switched_off() or not CACHELEVEL or DEBUG >= 3 or VIZ:
        return make()
    entry = None
    with contextlib.suppress(*DAMAGE):
        entry = FOLDER / hashlib.sha256(fingerprint() + repr(key).encode()).hexdigest()
        return pickle.loads(gzip.decompress(entry.read_bytes()))  # gzip checks a CRC
    start = time.perf_counter()
    result = make()
    if entry and time.perf_counter() - start > WORTH_SECONDS:
        with contextlib.suppress(RecursionError, AttributeError, *DAMAGE):
            write(entry, gzip.compress(pickle.dumps(result), 1))
    return result


def write(entry: Path, data: bytes) -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=FOLDER) as private:
        draft = Path(private, entry.name)
        draft.write_bytes(data)
        draft.replace(entry)
