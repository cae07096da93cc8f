"""Has other processes capture a model's later entries, while this one does the first.

The entries must share their weights, so this process still captures each in the end. But by then
their kernels are in the compiler's cache, and their code in the daemon's.
"""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from tinygrad.device import Device

from uopd.backend import disk, workers
from uopd.backend.connection import connection_of
from uopd.backend.tinygrad.private import free_cached_memory
from uopd.onnx.entries import Tracer
from uopd.onnx.graph import Arrays, Graph

Examples = tuple[Arrays, Mapping[str, int]]  # what `Tracer.step` takes
MOST_BYTES = 4 << 30  # of the copies of the weights, which lie on the host and on the device


def rehearse(path: Path, graph: Graph, entries: Sequence[Examples]) -> Callable[[], None]:
    """Starts on the entries, with up to half of the cores. Returns what waits for that."""
    room = min(MOST_BYTES, connection_of(Device.DEFAULT).session.device.memory // 8)
    copies = room // (1 + sum(each.nbytes for each in graph.weights.values()))
    count = min(len(entries), copies, workers.spare_count()) if disk.is_in_use() else 0
    shares = [(path, entries[first::count]) for first in range(count)]
    return workers.in_background(capture_all, shares)


def capture_all(path: Path, entries: Sequence[Examples]) -> None:
    with contextlib.suppress(Exception):  # the conversion itself will meet it, and say so
        tracer = Tracer(Graph(path))
        for examples in entries:
            tracer.step(*examples)
        del tracer
    gc.collect()
    free_cached_memory(Device.DEFAULT)
