"""The device UOPD: its memory, and calls that are sent one at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tinygrad.device import (
    BufferSpec,
    Compiled,
    LRUAllocator,
    ProfileDeviceEvent,
    ProfileProgramEvent,
    Program,
    TinyELF,
)
from tinygrad.helpers import PROFILE

from uopd.backend.renderer import UOPDRenderer, arch_of
from uopd.backend.runtime.connection import connection_of, part, profiled, transfer
from uopd.backend.runtime.graph import UOPDGraph
from uopd.library import Batch, Call, Scalar, Status, UopdError, View


class UOPDAllocator(LRUAllocator["UOPDDevice"]):
    """The opaque part of a Buffer, its `_buf`, is a View."""

    def alloc(self, size: int, options: BufferSpec | None = None) -> Any:
        if options is not None and options.external_ptr is not None:
            raise UopdError("an address means nothing to the daemon; copy the data into a Tensor")
        try:
            return super().alloc(size, options)
        except MemoryError as error:
            # tinygrad calls every failure here a lack of memory, even a daemon that has gone.
            cause = error.__cause__
            if isinstance(cause, UopdError) and cause.status not in (
                Status.NO_MEMORY,
                Status.LIMIT,
            ):
                raise cause from None
            raise MemoryError(f"{error}: {cause}") from None

    def _alloc(self, size: int, options: BufferSpec) -> View:
        return View(self.dev.session.buffer_create(size), 0, 0, size)

    def _free(self, opaque: View, options: BufferSpec) -> None:
        self.dev.session.buffer_destroy(opaque.buffer)

    def _offset(self, buf: View, size: int, offset: int) -> View:
        return part(buf, offset, size)

    def _copyin(self, dest: View, src: memoryview) -> None:
        view = part(dest, 0, src.nbytes)
        self._copy("TINY", self.dev.device, lambda: self.dev.session.write(view, src))

    def _copyout(self, dest: memoryview, src: View) -> None:
        view = part(src, 0, dest.nbytes)
        self._copy(self.dev.device, "TINY", lambda: self.dev.session.read(view, dest))

    def _transfer(
        self, dest: View, src: View, sz: int, src_dev: UOPDDevice, dest_dev: UOPDDevice
    ) -> None:
        ends = dest_dev.session, part(dest, 0, sz), src_dev.session, part(src, 0, sz)
        self._copy(src_dev.device, dest_dev.device, lambda: transfer(*ends))

    def _copy(self, source: str, target: str, copy: Callable[[], None]) -> None:
        def copy_and_wait() -> None:
            copy()
            self.dev.synchronize()

        if PROFILE:
            profiled(f"{self.dev.device}:COPY", f"{source} -> {target}", copy_and_wait)
        else:
            copy()


class UOPDProgram(Program["UOPDDevice"]):
    def __init__(self, dev: UOPDDevice, obj: TinyELF) -> None:
        self.dev, self.name, self.profile_key = dev, obj.name, obj.profile_key
        self.loaded = dev.connection.program(obj.lib.decode())
        if PROFILE:
            event = ProfileProgramEvent(dev.device, obj.name, obj.lib, None, None, obj.profile_key)
            Compiled.profile_events.append(event)

    def __call__(
        self,
        *bufs: View,
        global_size: tuple[int, ...] = (),
        local_size: tuple[int, ...] | None = None,
        vals: tuple[int | None, ...] = (),
        wait: bool = False,
        timeout: int | None = None,
    ) -> float | None:
        """A program knows its own sizes. BEAM times a part of it by passing a smaller grid."""
        blocks = math.prod(global_size) if wait and global_size else 0
        scalars = [Scalar(value) for value in vals if value is not None]  # None stands for core_id
        call = Call(self.loaded.number, len(bufs), len(scalars), blocks if blocks < 2**32 else 0)
        batch, session = Batch((call,), bufs, scalars), self.dev.session
        if not PROFILE:
            return session.run(batch, wait)
        return profiled(
            self.dev.device, self.name, lambda: session.run(batch, True), self.profile_key
        )


class UOPDDevice(Compiled):
    def __init__(self, device: str) -> None:
        self.connection = connection_of(device)
        self.session = self.connection.session
        arch = arch_of(self.session.device)
        super().__init__(device, UOPDAllocator(self), [UOPDRenderer], UOPDProgram, UOPDGraph, arch)
        # Events are stamped by the host's clock, so there is no difference to declare.
        Compiled.profile_events += [
            ProfileDeviceEvent(device),
            ProfileDeviceEvent(f"{device}:COPY"),
        ]

    def synchronize(self) -> None:
        self.session.synchronize()
