"""Keeps what took long to work out in tinygrad's cache on disk, for later processes.

An entry's key has the source of the shim and of tinygrad's compiler in it, and every environment
variable that those read. A cache that is damaged, full or out of reach costs only time.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import pickle
import re
import sqlite3
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import tinygrad
from tinygrad.helpers import CACHELEVEL, DEBUG, VIZ, ContextVar, diskcache_get, diskcache_put

WITHOUT = frozenset(os.environ.get("UOPD_WITHOUT", "").split(","))
TABLE = "uopd"
WORTH_SECONDS = 0.01  # anything quicker is made again
COMPILER = "codegen", "uop", "schedule", "mixin", "dtype.py", "renderer/__init__.py"
DAMAGE = sqlite3.Error, OSError, zlib.error, pickle.PickleError, EOFError, ValueError, TypeError

Result = TypeVar("Result")


@functools.cache
def fingerprint() -> bytes:
    roots = Path(__file__).parent, *(Path(tinygrad.__file__).parent / each for each in COMPILER)
    files = (file for root in roots for file in (sorted(root.rglob("*.py")) or [root]))
    source = b"".join(file.read_bytes() for file in files)
    names = sorted(set(re.findall(rb'getenv\("(\w+)"', source)))
    return hashlib.sha256(
        source + repr((sorted(WITHOUT), *map(os.getenvb, names))).encode()
    ).digest()


def settings() -> dict[str, object]:
    """All that a `Context` can change, for the key of work that may read any of it."""
    return {name: each.value for name, each in sorted(ContextVar._cache.items())}


def kept(key: tuple[object, ...], make: Callable[[], Result]) -> Result:
    """`key` is all else that `make` depends on. Whoever watches the compiler sees it work."""
    if "cache" in WITHOUT or not CACHELEVEL or DEBUG >= 3 or VIZ:
        return make()
    name = ""
    with contextlib.suppress(*DAMAGE):
        name = hashlib.sha256(fingerprint() + repr(key).encode()).hexdigest()
        if (packed := diskcache_get(TABLE, name)) is not None:
            return pickle.loads(zlib.decompress(packed))  # which checks a sum
    start, result = time.perf_counter(), make()
    if name and time.perf_counter() - start > WORTH_SECONDS:
        with contextlib.suppress(RecursionError, AttributeError, *DAMAGE):
            diskcache_put(TABLE, name, zlib.compress(pickle.dumps(result), 1))
    return result
