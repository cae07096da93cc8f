"""Lays a CPU kernel's UOps out in blocks, threads and loops, for the schedules in simd.py.

The daemon runs a block of 8 or 16 threads as a SIMD group, with a thread in each lane of a vector.
So a schedule picks the axis along which threads lie, and a tile of results that each thread holds.
The other output axes become blocks, which the daemon spreads over the cores.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, cast

from tinygrad.codegen.gpudims import get_grouped_dims
from tinygrad.codegen.simplify import pm_flatten_range, pm_reduce_unparented
from tinygrad.dtype import AddrSpace, DType
from tinygrad.helpers import ceildiv
from tinygrad.uop.ops import AxisType, Ops, UOp, graph_rewrite
from tinygrad.uop.symbolic import sym

from uopd.backend.analysis.axes import is_contiguous, is_fixed, size, slope
from uopd.backend.analysis.chip import MOST_BLOCKS, Chip
from uopd.backend.analysis.kernel import Kernel, UnsupportedError
from uopd.backend.analysis.numbers import HIDING_PADDING
from uopd.backend.schedules.cost import Candidate, on_cores

SIMD_WIDTH, WIDE_SIMD_WIDTH = 8, 16

# These costs are in vector loads, each of which takes about a cycle.
GATHER = 8
UNSURE = 3  # threads are side by side only now and then, or only some of them are let in

Held = dict[UOp, int]  # how many results a thread holds along each output axis
Places = dict[UOp, UOp]  # what stands for each axis


class Cover(NamedTuple):
    """A cover cuts an axis into pieces of one width, which overlap if that does not divide it.

    For example, a length of 20 has pieces of 8 that start at 0, 6 and 12.
    """

    length: int
    width: int

    @property
    def pieces(self) -> int:
        return int(ceildiv(self.length, self.width))

    def start(self, piece: UOp) -> UOp:
        """Returns where a piece starts, in a form that the daemon can prove to be in bounds."""
        if self.length % self.width == 0:
            return piece * self.width
        return piece * (self.length - self.width) // (self.pieces - 1)

    def owns(self, piece: UOp, offset: UOp) -> UOp | None:
        """Returns the condition that a place is not in the next piece too, or None if none is."""
        if self.length % self.width == 0:
            return None
        return (self.start(piece) + offset < self.start(piece + 1)) | (piece > self.pieces - 2)


class Nest:
    """A nest is a kernel with one store, as it is being laid out in blocks and loops."""

    def __init__(self, kernel: Kernel, chip: Chip) -> None:
        if len(kernel.stores) != 1:
            raise UnsupportedError("it has several stores")
        self.kernel = kernel
        self.store = kernel.stores[0]
        self.chip = chip
        self.reduces, self.outputs = kernel.reductions, kernel.axes
        self.accesses = {access: kernel.terms(access) for access in kernel.accesses}
        self.numbers = kernel.new_numbers()

    def loop(self, count: int, kind: AxisType = AxisType.LOOP) -> UOp:
        axis: UOp = UOp.range(count, next(self.numbers), kind) if count > 1 else UOp.const(0)
        return axis

    def blocks(self, within: Held) -> Places:
        """Returns which piece of each output axis a block takes. `within` gives pieces' widths."""
        counts = {axis: cast("UOp | int", axis.src[0].ssimplify()) for axis in self.outputs}
        counts |= {axis: Cover(size(axis), width).pieces for axis, width in within.items()}
        counts = {
            axis: count for axis, count in counts.items() if isinstance(count, UOp) or count > 1
        }
        grid = tuple(counts.values())
        indices = get_grouped_dims("gidx", grid, (MOST_BLOCKS,) * 3, True) if grid else []
        pieces = dict(zip(counts, map(UOp.const(0).ufix, indices), strict=True))
        return {axis: pieces.get(axis, UOp.const(0)) for axis in self.outputs}

    def offer(self, name: str, loads: float, write: Callable[[], UOp]) -> Candidate:
        """Makes a candidate. `loads` is the cost of a SIMD group's worth of results, and `write`
        gives the kernel's stores."""

        def finish() -> UOp:
            sink: UOp = self.kernel.sink.replace(src=(write(),))
            has_nested_loops = any(len(each.src[1:]) > 1 for each in self.reduces)
            return self.separate_loops(sink) if has_nested_loops else sink

        each_core = loads * self.kernel.results / SIMD_WIDTH / self.chip.workgroups
        return Candidate(name, on_cores(self.chip, each_core), finish)

    def separate_loops(self, sink: UOp) -> UOp:
        """Gives loops of its own to each sum that shares only some of another's.

        A tile's sums share their loops. But one whose term folds may turn out to need only some of
        them, and tinygrad cannot share a part of a nest.
        """
        sink = graph_rewrite(sink, HIDING_PADDING)
        sink = graph_rewrite(sink, sym + pm_flatten_range + pm_reduce_unparented)
        nests: dict[UOp, tuple[UOp, ...]] = {}  # the first that each loop was seen in
        copies: dict[tuple[UOp, ...], Places] = {}
        moved = {}
        for each in (uop for uop in sink.toposort() if uop.op is Ops.REDUCE):
            nest = each.src[1:]
            first_seen = {nests.setdefault(loop, nest) for loop in nest}
            if first_seen - {nest}:
                fresh = {
                    loop: loop.replace(arg=(next(self.numbers), loop.arg[-1])) for loop in nest
                }
                moved[each] = placed(each, copies.setdefault(nest, fresh))
        result: UOp = sink.substitute(moved)
        return result


def fits_simd(axis: UOp) -> bool:
    return is_fixed(axis) and size(axis) >= SIMD_WIDTH


def waste(axis: UOp, width: int = SIMD_WIDTH) -> float:
    """Returns the factor by which overlapping pieces add to the work along an axis."""
    return Cover(size(axis), width).pieces * width / size(axis)


def access_cost(access: UOp, axis: UOp) -> int:
    """Returns the cost of a load or a store, with threads along `axis`."""
    index = access.src[1]
    if axis not in index.ranges:
        return 1
    step = slope(index, axis)
    if step != 1 and step > 1 / SIMD_WIDTH:
        return GATHER
    return 1 if is_contiguous(access, axis) else UNSURE


def members(tile: Held) -> Iterator[dict[UOp, int]]:
    for offsets in itertools.product(*map(range, tile.values())):
        yield dict(zip(tile, offsets, strict=True))


def placed(value: UOp, places: Places) -> UOp:
    result: UOp = value.substitute(places, walk=True)
    return result


def gated(store: UOp, *gates: UOp | None) -> UOp:
    target = store.src[0]
    index, valid = target.src[1].get_idx(), target.src[1].get_valid()
    wanted = [gate for gate in gates if gate is not None]
    if not wanted:
        return store
    target = target.replace(src=(target.src[0], index.valid(valid.uprod(*wanted))))
    return store.replace(src=(target, *store.src[1:]))


def real(loops: Iterable[UOp]) -> list[UOp]:
    """Leaves out the loops of one round, which are constants."""
    return [loop for loop in loops if loop.op is Ops.RANGE]


def summed(term: UOp, loops: Iterable[UOp], op: Ops) -> UOp:
    ranges = real(loops)
    result: UOp = term.reduce(*ranges, arg=op) if ranges else term
    return result


def ended(effects: Iterable[UOp], loops: Iterable[UOp]) -> UOp:
    result: UOp = UOp.group(*effects).end(*real(loops))
    return result


def memory(count: int, dtype: DType, number: int, space: AddrSpace) -> UOp:
    """Makes a buffer, with a number far above those of tinygrad's own accumulators."""
    result: UOp = UOp.placeholder((count,), dtype, (1 << 16) + number, space)
    return result


def flat(loops: Iterable[UOp]) -> UOp:
    index: UOp = UOp.const(0)
    for loop in loops:
        index = index * size(loop) + loop
    return index
