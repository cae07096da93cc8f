"""The device UOPD: its memory, and calls that are sent one at a time."""

from __future__ import annotations

import math
import os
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
from tinygrad.engine import worker
from tinygrad.helpers import PROFILE
from tinygrad.renderer import Renderer

from uopd.backend.connection import (
    LoadedProgram,
    Memory,
    connection_of,
    memory_in,
    profiled,
    transfer,
)
from uopd.backend.renderer import UOPDRenderer, arch_of, renderer_under
from uopd.backend.settings import FORCE, switched_off, words_of
from uopd.backend.tinygrad.graph import UOPDGraph
from uopd.backend.tinygrad.randomness import restart_stream
from uopd.backend.workers import keep_processes
from uopd.library import Batch, Call, Scalar, Session, Status, UopdError


class UOPDAllocator(LRUAllocator["UOPDDevice"]):
    """The opaque part of a Buffer, its `_buf`, is a Memory."""

    def alloc(self, size: int, options: BufferSpec | None = None) -> Any:
        if options is not None and options.external_ptr is not None:
            raise UopdError("an address means nothing to the daemon; copy the data into a Tensor")
        self.dev.connection.live_session()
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

    def free(self, opaque: Memory, size: int, options: BufferSpec | None = None) -> None:
        if opaque.session is self.dev.connection.session:  # lost memory must not enter the cache
            super().free(opaque, size, options)

    def _alloc(self, size: int, options: BufferSpec) -> Memory:
        session = self.dev.connection.session
        return memory_in(session, session.buffer_create(size), 0, size)

    def _free(self, opaque: Memory, options: BufferSpec) -> None:
        opaque.session.buffer_destroy(opaque.buffer)

    def _offset(self, buf: Memory, size: int, offset: int) -> Memory:
        return buf.part(offset, size)

    def _copyin(self, dest: Memory, src: memoryview) -> None:
        session, view = self.dev.connection.require(dest.session), dest.part(0, src.nbytes)
        self._copy("TINY", self.dev.device, lambda: session.write(view, src))

    def _copyout(self, dest: memoryview, src: Memory) -> None:
        session, view = self.dev.connection.require(src.session), src.part(0, dest.nbytes)
        self._copy(self.dev.device, "TINY", lambda: session.read(view, dest))

    def _transfer(
        self, dest: Memory, src: Memory, sz: int, src_dev: UOPDDevice, dest_dev: UOPDDevice
    ) -> None:
        src_dev.connection.require(src.session)
        dest_dev.connection.require(dest.session)
        ends = dest.part(0, sz), src.part(0, sz)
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
        self.text = obj.lib.decode()
        self.loaded = dev.connection.program(self.text)
        if PROFILE:
            event = ProfileProgramEvent(dev.device, obj.name, obj.lib, None, None, obj.profile_key)
            Compiled.profile_events.append(event)

    def __call__(
        self,
        *bufs: Memory,
        global_size: tuple[int, ...] = (),
        local_size: tuple[int, ...] | None = None,
        vals: tuple[int | None, ...] = (),
        wait: bool = False,
        timeout: int | None = None,
    ) -> float | None:
        """A program knows its own sizes. BEAM times a part of it by passing a smaller grid."""
        connection = self.dev.connection
        session = connection.live_session()
        for memory in bufs:
            connection.require(memory.session)
        if self.loaded.session is not session:
            self.loaded = connection.program(self.text)
        blocks = math.prod(global_size) if wait and global_size else 0
        scalars = [Scalar(value) for value in vals if value is not None]  # None stands for core_id
        call = Call(self.loaded.number, len(bufs), len(scalars), blocks if blocks < 2**32 else 0)
        batch = Batch((call,), bufs, scalars)
        if not PROFILE:
            return session.run(batch, wait)
        return profiled(
            self.dev.device, self.name, lambda: session.run(batch, True), self.profile_key
        )


class UOPDDevice(Compiled):
    def __init__(self, device: str) -> None:
        self.connection = connection_of(device)
        self.connection.on_renewal.append(self.on_renewal)
        keep_processes()
        self.early_programs: list[LoadedProgram] = []  # the latest run's, kept until their turns
        arch = arch_of(self.session)
        super().__init__(device, UOPDAllocator(self), [UOPDRenderer], UOPDProgram, UOPDGraph, arch)
        # Events are stamped by the host's clock, so there is no difference to declare.
        Compiled.profile_events += [
            ProfileDeviceEvent(device),
            ProfileDeviceEvent(f"{device}:COPY"),
        ]

    @property
    def renderer(self) -> Renderer:
        return renderer_under(super().renderer.target, switched_off(), words_of(FORCE.value))

    @property
    def session(self) -> Session:
        return self.connection.live_session()

    def on_renewal(self) -> None:
        self.allocator.free_cache()  # type: ignore[attr-defined]
        restart_stream(self.device, self.connection.session)

    def synchronize(self) -> None:
        if not self.connection.session.inherited:  # a child has no work before its own session
            self.connection.session.synchronize()


# A child has none of the threads that serve its parent's pool of compile processes.
os.register_at_fork(after_in_child=lambda: setattr(worker, "worker_pool", None))
