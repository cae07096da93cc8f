"""Writes a batch file's "unscheduled": its entries' kernels as tinygrad made them.

retarget/ reads it, to schedule them for another device.
"""

from __future__ import annotations

from typing import Any, cast

from tinygrad.device import Buffer
from tinygrad.uop.ops import Ops, UOp

from uopd.backend.callers.launches import Launch, base_of, copy_of, is_whole
from uopd.backend.tinygrad.kernel_data import NotPortableError, data_of, name_of
from uopd.document import Document, Json, Step


def unscheduled_of(document: Document) -> Json:
    """Where some kernel is for one device only, the section has just the reason."""
    section = _Section(document)
    try:
        entries = list(map(section.entry, document.steps.values()))
        kernels = list(map(data_of, section.kernels))
    except NotPortableError as reason:
        return {"missing": f"one of its kernels is written for one device: {reason}"}
    buffers = list(map(section.buffer, section.buffers))
    return {"buffers": buffers, "kernels": kernels, "entries": entries}


class _Section:
    """Numbers buffers and kernels as they come."""

    def __init__(self, document: Document) -> None:
        self.document = document
        self.buffers: dict[Buffer, int] = {}
        self.kernels: dict[UOp, int] = {}

    def buffer(self, buffer: Buffer) -> list[Any]:
        listed = self.document.buffers.get(buffer)
        return [name_of(buffer.dtype), buffer.size, *([listed["name"]] if listed else [])]

    def entry(self, step: Step) -> Json:
        entry = {
            "inputs": list(map(self.argument, step.recording.inputs)),
            "variables": {name: port.variable for name, port in step.integers.items()},
            "tf32": step.allows_tf32,
            "checks": [
                [name, self.document.view(extent, step), name_of(dtype), least, most]
                for name, extent, dtype, least, most in step.checks
            ],
            "calls": list(map(self.call, step.recording.launches)),
        }
        return entry | ({"together": list(step.capacity)} if step.capacity else {})

    def call(self, launch: Launch) -> list[Any]:
        if any(isinstance(each.device, tuple) for each in launch.call.src[1:]):
            raise NotPortableError("it is sharded")
        if launch.body.op is Ops.COPY:
            launch = copy_of(launch.arguments[0], launch.arguments[1], 0)
        if launch.body.op is not Ops.SINK:
            raise NotPortableError("it is compiled already")
        kernel = self.kernels.setdefault(launch.body, len(self.kernels))
        return [kernel, *map(self.argument, launch.arguments.values())]

    def argument(self, argument: UOp) -> int | list[Any]:
        number = self.buffers.setdefault(base_of(argument), len(self.buffers))
        view = cast(Buffer, argument.buffer)
        is_all = is_whole(argument)
        return number if is_all else [number, view.offset, name_of(view.dtype), view.size]
