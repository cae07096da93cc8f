"""Hands tinygrad a program that a schedule built whole.

tinygrad's passes would reorder a pipeline, and take seconds over a tile's thousands of ops. To run
a program it needs only the parameters and the text, and for its statistics an estimate of the work.
"""

from __future__ import annotations

from dataclasses import replace
from typing import cast

from tinygrad.helpers import DEBUG, round_up
from tinygrad.renderer import Estimates, Renderer
from tinygrad.uop.ops import GroupOp, Ops, ProgramInfo, UOp, smin, ssimplify

from uopd.backend.analysis.chip import LOCAL_BYTES, PRIVATE_BYTES, VECTOR_BYTES
from uopd.backend.analysis.kernel import Kernel, UnsupportedError, is_buffer
from uopd.backend.emit.text import live, parameters_of, text_of
from uopd.backend.ir.values import Program, concrete

WRITES = ("store",)
READS = ("load", "matrix")


def check_memory(program: Program) -> None:
    """Raises UnsupportedError if a program declares more memory than the daemon allows."""
    declared = [value for value in live(program.body) if value.op in ("local", "private")]
    for space, most, unit in (("local", LOCAL_BYTES, VECTOR_BYTES), ("private", PRIVATE_BYTES, 1)):
        arrays = (each for each in declared if each.op == space)
        sizes = (cast(int, each.operands[0]) * each.dtype.itemsize for each in arrays)
        if sum(round_up(size, unit) for size in sizes) > most:
            raise UnsupportedError(f"it needs more than {most} bytes of {space} memory")


def as_program_uop(program: Program, sink: UOp, schedule: str, renderer: Renderer) -> UOp:
    """Wraps a program as tinygrad's PROGRAM uop, with `sink` in place of a lowered kernel."""
    parameters = parameters_of(program)
    buffers = list(filter(is_buffer, parameters))
    scalars = []
    for slot in range(len(buffers), len(parameters)):
        scalar = parameters[slot]
        dtype = concrete(scalar.dtype)
        scalars.append(scalar.replace(dtype=dtype, arg=replace(scalar.arg, slot=slot, dtype=dtype)))

    def slots_used_by(ops: tuple[str, ...]) -> tuple[int, ...]:
        used = {value.operands[0] for value in program.body if value.op in ops}
        return tuple(buffer.arg.slot for buffer in buffers if program.parameters[buffer] in used)

    slots = tuple(buffer.arg.slot for buffer in buffers)
    written, read = slots_used_by(WRITES), slots_used_by(READS)
    # No grid is given, so the daemon runs the whole of the program's own.
    info = ProgramInfo(sink.arg.name, (), (), tuple(scalars), slots, written, read, renderer.target)
    text = text_of(program, sink.arg.function_name, schedule)
    if DEBUG >= 4:
        print(text)
    linear = UOp(Ops.LINEAR, src=(*buffers, *scalars))
    parts = sink, linear, UOp(Ops.SOURCE, arg=text), UOp(Ops.BINARY, arg=text.encode())
    return UOp(Ops.PROGRAM, src=parts, arg=info)


def estimates_of(kernel: Kernel) -> Estimates:
    """Counts the work that the script asks for, without padding or what a schedule repeats."""

    def times(uop: UOp) -> UOp:
        axes = {*uop.ranges, *(uop.src[1:] if uop.op is Ops.REDUCE else ())}
        count: UOp = UOp.const(1).uprod(*(axis.src[0] for axis in kernel.nodes if axis in axes))
        return count

    computed = (uop for uop in kernel.values if uop.op in GroupOp.ALU or uop.op is Ops.REDUCE)
    accessed: dict[tuple[UOp, bool], UOp] = {}
    for access in kernel.accesses:
        key = access.src[0], access in kernel.reads
        accessed[key] = times(access) * access.dtype.itemsize + accessed.get(key, 0)
    distinct_bytes = sum(
        smin(ssimplify(moved), buffer.max_numel() * buffer.dtype.itemsize)
        for (buffer, _), moved in accessed.items()
    )
    whole = Estimates(sum(map(times, computed)), sum(accessed.values()), distinct_bytes)
    result: Estimates = whole.simplify()
    return result
