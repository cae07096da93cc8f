"""Uploads once the Python lists that a captured function makes Tensors of, such as lookup tables.

A replay would otherwise copy each from the host again, and so fall into many batches.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import cast

from tinygrad.device import Buffer
from tinygrad.uop.ops import Ops, UOp

from uopd.backend.callers.launches import slots_written
from uopd.backend.regions.body import storages
from uopd.backend.tinygrad.tensors import buffers_under, live_tensors

HOST = (
    "PYTHON"  # the device of a list's bytes. NumPy's have another, and their owner may write them
)
MOST_BYTES = 1 << 20


def uploaded_once(linear: UOp, held: set[UOp], inputs: Sequence[UOp]) -> tuple[UOp, set[UOp]]:
    """Returns the calls without those copies, and the buffers that now have their bytes. No Tensor
    and no other call may be able to write either end of such a copy."""
    copies = [call for call in linear.src if is_literal(call)]
    if not copies:
        return linear, set()
    on_host = buffers_under(tensor.uop for tensor in live_tensors() if tensor.device == HOST)
    writers = Counter(buffer for call in linear.src for buffer in written_by(call))
    made: dict[tuple[object, ...], UOp] = {}
    moves: dict[UOp, UOp] = {}
    for target, source in (call.src[1:] for call in copies):
        if (
            target in held
            or source in inputs
            or source in on_host
            or writers[target] > 1
            or writers[source]
        ):
            continue
        data = cast(Buffer, source.buffer)
        key = target.device, target.dtype, bytes(data.as_memoryview())
        if key not in made:
            made[key] = UOp.new_buffer(target.device, target.max_numel(), target.dtype)
            cast(Buffer, made[key].buffer).ensure_allocated().copy_from(data)
        moves[target] = made[key]
    rest = (call for call in linear.src if not (call in copies and call.src[1] in moves))
    return linear.replace(src=tuple(rest)).substitute(moves, walk=True), set(made.values())


def is_literal(call: UOp) -> bool:
    if call.src[0].op is not Ops.COPY or any(each.op is not Ops.BUFFER for each in call.src[1:]):
        return False
    target, source = call.src[1:]
    is_ours = isinstance(target.device, str) and target.device.partition(":")[0] == "UOPD"
    return is_ours and source.device == HOST and source.nbytes() <= MOST_BYTES


def written_by(call: UOp) -> list[UOp]:
    is_known = call.src[0].op in (Ops.SINK, Ops.COPY, Ops.PROGRAM)
    slots = slots_written(call.src[0]) if is_known else range(len(call.src) - 1)
    return [buffer for slot in slots for buffer in storages(call.src[1 + slot])]
