"""Builds the kernels that replace another, and the scratch through which they pass results."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from tinygrad.dtype import DType
from tinygrad.helpers import DEBUG, ceildiv
from tinygrad.renderer import Estimates, Renderer
from tinygrad.uop.ops import AxisType, KernelInfo, Ops, UOp

from uopd.backend.analysis.axes import Axes, footprint, in_memory_order, points, size
from uopd.backend.analysis.chip import VECTOR_BYTES, Chip
from uopd.backend.analysis.kernel import Kernel, UnsupportedError, is_buffer, simplified
from uopd.backend.emit.program import as_program_uop, check_memory
from uopd.backend.emit.text import parameters_of
from uopd.backend.ir.values import Program
from uopd.backend.schedules import choice, cost
from uopd.backend.schedules.cost import Work
from uopd.backend.schedules.ranking import family_of

SPARE_BYTES = 256 << 20  # of scratch, or twice a kernel's largest buffer if that is more
FIRST_SCRATCH = 1 << 20  # a slot above those of any call

Result = TypeVar("Result")
Callee = tuple[UOp, tuple[UOp, ...]]  # a SINK or a PROGRAM, and the PARAMs that it is called with


class Planned(NamedTuple):
    """A planned part is a program whose schedule is already chosen, and which is no plain kernel.
    It does `operations` at each point of `axes`."""

    schedule: str
    work: Work
    axes: Axes
    operations: int
    write: Callable[[], Program]


Part = Kernel | Planned


class Draft:
    """A draft stands for a kernel that stores to `target`, and builds it only when asked. Building
    is slow, and most ways can be seen to lose without it."""

    def __init__(self, target: UOp, build: Callable[[], Kernel]) -> None:
        self.target, self.build = target, functools.cache(build)


class Way(NamedTuple):
    """A way is a list of parts that can replace a kernel, with the names of the rewrites that made
    them."""

    names: tuple[str, ...]
    parts: Sequence[Part]
    cycles: float


class Scratch:
    """Scratch makes PARAMs that stand for new buffers, on the device of the buffer that it is
    given."""

    def __init__(self, like: UOp) -> None:
        self.like = like
        self.slots = itertools.count(FIRST_SCRATCH)

    def buffer(self, dtype: DType, count: int) -> UOp:
        arg = replace(self.like.arg, slot=next(self.slots), dtype=dtype)
        return self.like.replace(dtype=dtype, src=(UOp.const(count),), arg=arg)

    def array(self, dtype: DType, axes: Axes, pitch: int = 1) -> UOp:
        """Returns an access to a new buffer that has an element for each point of the axes. Lines
        along the first axis start at multiples of `pitch`."""
        return self.lines(dtype, axes[:1], axes[1:], pitch)

    def lines(self, dtype: DType, along: Axes, across: Axes, pitch: int = 0) -> UOp:
        """Without a `pitch`, its lines start at whole vectors."""
        pitch = pitch or VECTOR_BYTES // dtype.itemsize
        stride = ceildiv(points(along), pitch) * pitch
        index = flat(along) + flat(across, stride)
        return self.buffer(dtype, stride * points(across)).index(index.simplify())


def flat(axes: Iterable[UOp], stride: int = 1) -> UOp:
    """Returns the number of a point among the axes, innermost first, times `stride`."""
    index = UOp.const(0)
    for axis in axes:
        index += axis * stride
        stride *= size(axis)
    return index


def kernel_of(*stores: UOp) -> Kernel:
    """Returns a kernel that does the stores at every point of their axes, whichever kind of axis
    those were before."""
    store = UOp.group(*stores)
    outputs = in_memory_order(store.ranges, stores[0].src[0])[::-1]
    others = (uop for uop in store.toposort() if uop.op is Ops.RANGE and uop not in outputs)
    numbered = enumerate([*sorted(others, key=lambda axis: axis.arg[:-1]), *outputs])
    fresh = {
        axis: axis.replace(arg=(number, AxisType.WEAK if axis in outputs else AxisType.REDUCE))
        for number, axis in numbered
    }
    ended = store.substitute(fresh, walk=True).end(*(fresh[axis] for axis in outputs))
    # With its slots renumbered, it is often the same as one that was simplified before.
    callee, buffers = callee_of(ended.sink(arg=KernelInfo()))
    back = {new: old for old, new in renumbered(buffers).items()}
    return Kernel(simplified(callee, split_axes=True).substitute(back, walk=True))


def renumbered(buffers: Iterable[UOp]) -> dict[UOp, UOp]:
    return {uop: uop.replace(arg=replace(uop.arg, slot=at)) for at, uop in enumerate(buffers)}


@functools.lru_cache(maxsize=1024)
def callee_of(sink: UOp, order: tuple[UOp, ...] = ()) -> Callee:
    """Returns a kernel with its slots renumbered, so that it takes only the buffers that it uses;
    and those buffers. They keep their order, unless another is given."""
    used = order or sorted(filter(is_buffer, sink.toposort()), key=lambda uop: uop.arg.slot)
    return sink.substitute(renumbered(used), walk=True), tuple(used)


def cycles_of(parts: Iterable[Part], chip: Chip) -> float:
    """Estimates the cycles that the parts take one after another, with a wait for each."""
    return sum(cycles_of_part(part, chip) + cost.of_wait(chip) for part in parts)


def least_cycles(parts: Iterable[Planned | Draft], chip: Chip) -> float:
    """Returns no more than `cycles_of` will. A draft takes at least as long as its stores."""
    least = (
        cost.of_bytes(footprint(part.target), chip) if isinstance(part, Draft) else part.work.cycles
        for part in parts
    )
    return sum(cycles + cost.of_wait(chip) for cycles in least)


def built(parts: Iterable[Planned | Draft]) -> list[Part]:
    return [part.build() if isinstance(part, Draft) else part for part in parts]


def cycles_of_part(part: Part, chip: Chip) -> float:
    if isinstance(part, Planned):
        return part.work.cycles
    return choice.cycles(callee_of(part.sink)[0], chip)


def written(part: Part, renderer: Renderer) -> Callee:
    """Returns what to call for a part. Raises UnsupportedError if a planned program cannot be
    written after all."""
    if isinstance(part, Kernel):
        return callee_of(part.sink)
    schedule, work, axes, operations, write = part
    program = write()
    check_memory(program)
    cost.estimates[schedule] = work
    used = [each for each in parameters_of(program) if is_buffer(each)]
    slots = renumbered(used)
    program.parameters = {slots.get(uop, uop): value for uop, value in program.parameters.items()}
    name = "_".join(("r", *(str(size(axis)) for axis in axes)))
    count = UOp.const(operations).uprod(*(axis.src[0] for axis in axes))
    moved = sum(each.max_numel() * each.dtype.itemsize for each in used)
    info = KernelInfo(name, estimates=Estimates(count, moved, moved).simplify())
    sink = UOp.sink(*slots.values(), arg=info)
    return as_program_uop(program, sink, schedule, renderer), tuple(used)


def planned_in(parts: Iterable[Part]) -> list[str]:
    """Names the families of the schedules that parts have already."""
    return [family_of(part.schedule) for part in parts if isinstance(part, Planned)]


def unless_refused(attempt: Callable[[], Result], outcome: str) -> Result | None:
    """Returns what `attempt` does, or None if it raises UnsupportedError. DEBUG=3 then shows the
    `outcome` and the reason."""
    try:
        return attempt()
    except UnsupportedError as reason:
        if DEBUG >= 3:
            print(f"uopd: {outcome}: {reason}")
        return None


def device_of(call: UOp) -> str | tuple[str, ...]:
    """Returns a call's device, or a tuple of them if it is sharded."""
    return (call.src[1].device if call.src[1:] else None) or ()


def calls_of(callees: Iterable[Callee], call: UOp, given: dict[int, UOp]) -> list[UOp]:
    """Returns a call like `call` for each callee. `given` has the argument for each slot, and gains
    new buffers for the slots of scratch."""
    device = device_of(call)
    calls = []
    for body, parameters in callees:
        for each in parameters:
            if each.arg.slot not in given:
                given[each.arg.slot] = UOp.new_buffer(device, each.max_numel(), each.dtype)
        calls.append(call.replace(src=(body, *(given[each.arg.slot] for each in parameters))))
    return calls
