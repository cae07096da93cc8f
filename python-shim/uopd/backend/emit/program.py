"""Hands tinygrad a program that a schedule built whole.

tinygrad's passes would reorder a pipeline, and take seconds over a tile's thousands of ops. All
that it needs in order to run one is its parameters and its text, and for its statistics estimates.
"""

from __future__ import annotations

from dataclasses import replace

from tinygrad.helpers import DEBUG
from tinygrad.renderer import Estimates, Renderer
from tinygrad.uop.ops import GroupOp, Ops, ProgramInfo, UOp, smin, ssimplify

from uopd.backend.analysis.kernel import Kernel, is_buffer
from uopd.backend.emit.text import parameters_of, text_of
from uopd.backend.ir.values import Program, concrete

ACCESSES = ("store", "load", "matrix")


def as_tinygrads(program: Program, sink: UOp, schedule: str, renderer: Renderer) -> UOp:
    """The PROGRAM, which keeps `sink` in place of a lowered kernel."""
    parameters = parameters_of(program)
    buffers = list(filter(is_buffer, parameters))
    scalars = [
        uop.replace(
            dtype=(dtype := concrete(uop.dtype)), arg=replace(uop.arg, slot=at, dtype=dtype)
        )
        for at, uop in enumerate(parameters[len(buffers) :], len(buffers))
    ]
    uses = [(value.op, value.operands[0]) for value in program.body if value.op in ACCESSES]
    written, read = (
        {
            buffer
            for buffer in buffers
            if any((op, program.parameters[buffer]) in uses for op in ops)
        }
        for ops in (ACCESSES[:1], ACCESSES[1:])
    )
    slots, outs, ins = (
        tuple(buffer.arg.slot for buffer in buffers if buffer in among)
        for among in (buffers, written, read)
    )
    # With no grid given, all of its own runs.
    info = ProgramInfo(sink.arg.name, (), (), tuple(scalars), slots, outs, ins, renderer.target)
    text = text_of(program, sink.arg.function_name, schedule)
    if DEBUG >= 4:
        print(text)
    linear = UOp(Ops.LINEAR, src=(*buffers, *scalars))
    parts = sink, linear, UOp(Ops.SOURCE, arg=text), UOp(Ops.BINARY, arg=text.encode())
    return UOp(Ops.PROGRAM, src=parts, arg=info)


def estimates_of(kernel: Kernel) -> Estimates:
    """The work that the script asks for. Padding, and what a schedule works out twice, are not."""

    def times(uop: UOp) -> UOp:
        axes = {*uop.ranges, *(uop.src[1:] if uop.op is Ops.REDUCE else ())}
        count: UOp = UOp.const(1).uprod(*(axis.src[0] for axis in kernel.nodes if axis in axes))
        return count

    computed = (uop for uop in kernel.values if uop.op in GroupOp.ALU or uop.op is Ops.REDUCE)
    accessed: dict[tuple[UOp, bool], UOp] = {}
    for access in kernel.accesses:
        key = access.src[0], access in kernel.reads
        accessed[key] = times(access) * access.dtype.itemsize + accessed.get(key, 0)
    once = (smin(ssimplify(n), b.max_numel() * b.dtype.itemsize) for (b, _), n in accessed.items())
    whole = Estimates(sum(map(times, computed)), sum(accessed.values()), sum(once))
    result: Estimates = whole.simplify()
    return result
