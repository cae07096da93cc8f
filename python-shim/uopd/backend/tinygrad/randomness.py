"""The buffers behind tinygrad's random numbers on a device: a key, and a count of those drawn."""

from __future__ import annotations

import hashlib
import itertools
import struct
from typing import cast

from tinygrad.device import Buffer
from tinygrad.tensor import Tensor
from tinygrad.uop.ops import Ops

from uopd.backend.connection import Memory
from uopd.library import Session

_restarts = itertools.count(1)


def stream_buffers(device: str) -> tuple[Buffer | None, Buffer | None]:
    """The key and the count. Each is None until it is on the device."""
    found: list[Buffer | None] = []
    for tensors in Tensor._device_seeds, Tensor._device_rng_counters:
        uop = tensors[device].uop if device in tensors else None
        while uop is not None and uop.op in (Ops.AFTER, Ops.RESHAPE):
            uop = uop.src[0]
        found.append(None if uop is None else cast(Buffer | None, uop.realized))
    return found[0], found[1]


def restart_stream(device: str, session: Session) -> None:
    """Gives both new memory after theirs was lost, since every new random Tensor reads them. The
    key is as it was, and the count goes on from far beyond any number drawn before."""
    key, count = stream_buffers(device)
    if key is not None:
        index = list(Tensor._device_seeds).index(device).to_bytes(4, "big")
        _refill(key._buf, session, int.from_bytes(hashlib.sha256(index).digest()), Tensor._seed)
    if count is not None:
        _refill(count._buf, session, 0, next(_restarts) << 20)


def _refill(memory: Memory, session: Session, *words: int) -> None:
    """In place, since the call that finds the session lost may already hold `memory`."""
    memory.session, memory.buffer = session, session.buffer_create(memory.size)
    session.write(memory, struct.pack("<2I", *(word % 2**32 for word in words)))
