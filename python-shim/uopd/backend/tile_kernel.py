"""Writes the program of a contraction, for a given tiling.

A block computes one tile of the output. It walks along k with two copies of each operand's tile
in local memory. In each step it starts the loads of the next tiles, multiplies the present ones,
and only then applies the fused work to what has arrived and stores it: one barrier a step.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from tinygrad.dtype import dtypes
from tinygrad.uop.ops import UOp

from uopd.backend.tile_builder import VECTOR_BYTES, Builder, Sum, Value
from uopd.backend.tile_contraction import (
    Axes,
    Contraction,
    Operand,
    Product,
    is_symbolic,
    size,
    spacing,
    vector_lanes,
)
from uopd.backend.tile_expression import Evaluator, Number, Parameters
from uopd.backend.tile_layout import (
    OTHER,
    Bit,
    Cells,
    Layout,
    Tiling,
    cell_order,
    loader,
    log2,
    swizzled,
)

Element = dict[Bit, Sum]  # the value of each of its bits; one that is missing is 0

ZERO = Sum(0)
EXCHANGED_BITS = 4  # a thread hands over 16 partial sums at a time
FINISHED_AT_ONCE = 16
FEW_STEPS = 8  # with no more, it pays to repeat the code of the last step without its loads


def each(bits: Sequence[Bit], fixed: Mapping[Bit, Sum]) -> list[Element]:
    """Every element that differs from `fixed` in `bits`, of which the first changes fastest."""
    choices = itertools.product((ZERO, Sum(1)), repeat=len(bits))
    return [{**fixed, **dict(zip(bits[::-1], choice, strict=True))} for choice in choices]


def number(bits: Iterable[Bit], element: Element, start: Sum = ZERO) -> Sum:
    """`start`, plus what the element's `bits` spell, lowest first."""
    for place, bit in enumerate(bits):
        start = start.plus(element.get(bit, 0), 1 << place)
    return start


def operand_bytes(tiling: Tiling, itemsize: int) -> int:
    return 2 * (tiling.side("m") + tiling.side("n")) * tiling.side("k") * itemsize


def runs_along_k(operand: Operand, side: Axes, k: Axes) -> bool:
    """Whether neighbours in the operand's buffer differ in k, and not in m or n."""
    of_side, of_k = ((spacing(operand.main, axis), -axis.vmax) for axis in (side[0], k[0]))
    return of_k < of_side


class Kernel:
    """Making one writes the program into its `builder`, all but its `parameters`' declarations.

    With `loads_early`, a step's loads start before its barrier, past which no compiler delays them.
    That suits only a device whose barriers do not wait for loads."""

    def __init__(self, contraction: Contraction, tiling: Tiling, loads_early: bool) -> None:
        self.contraction, self.tiling, self.loads_early = contraction, tiling, loads_early
        self.builder = builder = Builder()
        self.parameters = Parameters(builder)
        self.axes = {"m": contraction.m, "n": contraction.n}
        runs = {
            "m": VECTOR_BYTES // dtypes.float32.itemsize,
            "n": vector_lanes(contraction.store.src[0], contraction.n[0]),
            "k": 1 << sum(axis == "k" for axis, _ in tiling.unit.layouts["n"].registers),
        }
        self.orders = {axis: tiling.order(axis, run) for axis, run in runs.items()}

        n, m = (self.block(at, self.axes[axis], tiling.side(axis)) for at, axis in enumerate("nm"))
        batch = self.block(2, contraction.batch, 1)
        self.corner = {"m": m.times(tiling.side("m")), "n": n.times(tiling.side("n"))}
        self.batch = self.point(contraction.batch, batch)
        thread = self.thread(n.plus(m).plus(batch))
        self.thread_bits = self.unravel(thread, [2] * log2(tiling.threads))

        exchanged = 4 * tiling.threads << EXCHANGED_BITS if tiling.waves.k else 0
        local_bytes = max(operand_bytes(tiling, contraction.dtype.itemsize), exchanged)
        self.local = builder.pinned("local", dtypes.float32, local_bytes // 4)
        self.finish({p.reduction: self.sum_across_waves(self.sum(p)) for p in contraction.products})

    def extent(self, axes: Axes) -> Sum:
        """How many points the axes have in this run."""
        if not axes:
            return Sum(1)
        return Evaluator(self.parameters, [{}]).sums(axes[-1].src[0])[0].times(size(axes[:-1]))

    def tile_count(self, axes: Axes, side: int) -> Sum:
        return self.builder.divide(self.extent(axes).plus(side - 1), side)[0]

    def block(self, dimension: int, axes: Axes, side: int) -> Sum:
        count = self.tile_count(axes, side)
        last, extent = count.bounds()[1] - 1, self.builder.integer(count)
        return self.builder.bounded(0, last, "block", extent, dimension)

    def thread(self, block: Sum) -> Sum:
        """The thread's number, plus a zero that compilers take to change with the block. Otherwise
        they work out all of its addresses ahead of the loop over blocks, and spill them."""
        builder, threads = self.builder, self.tiling.threads
        beyond = Sum(block.bounds()[1] + 1)
        zero = builder.pure("div", dtypes.int32, builder.integer(block), builder.integer(beyond))
        own = builder.pure("thread", dtypes.int32, 0, threads)
        return builder.bounded(0, threads - 1, "add", own, zero)

    def unravel(self, flat: Sum, extents: Iterable[int]) -> list[Sum]:
        """Past the end it wraps round, so what lies beyond a ragged edge is safe to load."""
        parts = []
        for extent in extents:
            flat, part = self.builder.divide(flat, extent)
            parts.append(part)
        return parts

    def point(self, axes: Axes, flat: Sum) -> dict[UOp, Number]:
        builder, parts = self.builder, self.unravel(flat, (size([axis]) for axis in axes))
        if axes and is_symbolic(axes[-1]):
            inside = builder.less(parts[-1], self.extent(axes[-1:]))
            operands = inside, builder.integer(parts[-1]), builder.integer(ZERO)
            parts[-1] = builder.bounded(0, size(axes[-1:]) - 1, "where", *operands)
        return dict(zip(axes, parts, strict=True))

    def own(self, layout: Layout) -> Element:
        """The bits that this thread's number fixes."""
        return {bit: at for bit, at in zip(layout.threads, self.thread_bits, strict=True) if bit}

    def locate(
        self, elements: Sequence[Element], axis: str, axes: Axes, corner: Sum
    ) -> tuple[list[dict[UOp, Number]], list[Value]]:
        """For each element, the values of the kernel's `axes`, and whether it lies within them."""
        flats = [number(self.orders[axis], element, corner) for element in elements]
        points = {flat: self.point(axes, flat) for flat in dict.fromkeys(flats)}
        extent = self.extent(axes)
        return [points[flat] for flat in flats], [self.builder.less(flat, extent) for flat in flats]

    def cell(self, cells: Cells, element: Element, start: Sum) -> Sum:
        flipped = dict(element)
        for bit, other in cells.flips.items():
            first, second = sorted((element[bit], element[other]), key=lambda at: bool(at.terms))
            if first.terms:
                operands = map(self.builder.integer, (first, second))
                flipped[bit] = self.builder.bounded(0, 1, "xor", *operands)
            else:
                flipped[bit] = first.plus(second, -1 if first.constant else 1)
        return number(cells.bits, flipped, start)

    def sum(self, product: Product) -> list[Value]:
        """This thread's part of the product, in the order of C's registers."""
        builder, tiling = self.builder, self.tiling
        stages = [Stage(self, product, axis) for axis in "mn"]
        steps = self.tile_count(product.k, tiling.side("k"))
        count = 1 << len(tiling.held("k").registers)
        sums, slots = builder.pinned("private", dtypes.float32, count), list(map(Sum, range(count)))
        most = steps.bounds()[1]
        looped = steps.plus(-1) if most <= FEW_STEPS else steps
        # Matrix units would idle while a step's first slice is read, so they get the one before.
        early, late = each(tiling.repeat_bits("k"), {}), []
        if most > FEW_STEPS and self.loads_early and tiling.unit.name != "fma":
            late.append(early.pop())

        def read(slices: Sequence[Element], step: Sum) -> Iterator[list[list[Value]]]:
            return ([stage.read(k, builder.divide(step, 2)[1]) for stage in stages] for k in slices)

        for deposit in [stage.fetch(ZERO) for stage in stages]:
            deposit(ZERO)
        if late:
            for stage in stages:
                stage.clear(Sum(1))
            builder.effect("barrier")
        if looped != ZERO:
            with builder.loop(looped) as step:
                if not self.loads_early:
                    builder.effect("barrier")
                deposits = [stage.fetch(builder.divide(step.plus(1), most)[1]) for stage in stages]
                left = list(read(late, step.plus(1)))
                if self.loads_early:
                    builder.effect("barrier")
                slices = itertools.chain(left, read(early, step))
                totals = self.multiply(slices, builder.load(sums, dtypes.float32, slots))
                builder.store(sums, slots, totals)
                for deposit in deposits:
                    deposit(builder.divide(step.plus(1), 2)[1])
        if looped != steps:
            builder.effect("barrier")
        rest = read(late if looped == steps else early, steps.plus(-1))
        totals = self.multiply(rest, builder.load(sums, dtypes.float32, slots))
        if tiling.waves.k or product is not self.contraction.products[-1]:
            builder.effect("barrier")
        return totals

    def multiply(self, slices: Iterable[list[list[Value]]], totals: list[Value]) -> list[Value]:
        """Adds the products of each slice's A and B to the totals."""
        builder, unit = self.builder, self.tiling.unit
        *operand_lanes, lanes = (1 << len(unit.layouts[lacking].registers) for lacking in "nmk")
        op = ("fma",) if unit.name == "fma" else ("wmma", unit.name)
        sums = builder.stacks(totals, lanes)
        for operands in slices:
            pairs = itertools.product(*map(builder.stacks, operands, operand_lanes))
            sums = [
                builder.pinned(op[0], dtypes.float32, *pair, total, *op[1:], lanes=lanes)
                for pair, total in zip(pairs, sums, strict=True)
            ]
        return [lane for vector in sums for lane in builder.lanes(vector, lanes)]

    @functools.cached_property
    def shares(self) -> tuple[list[Bit], Element, Value]:
        """What a thread finishes: the bits that its registers keep, those that are fixed, and
        whether it has anything. Waves that differ in k trade their bits for the registers' last."""
        held = self.tiling.held("k")
        fixed, kept = self.own(held), self.result_order()
        splits = [fixed.pop(bit) for bit in self.tiling.wave_bits("k")]
        while splits and kept:
            fixed[kept.pop()] = splits.pop()
        return kept, fixed, self.builder.all(self.builder.less(at, Sum(1)) for at in splits)

    def result_order(self) -> list[Bit]:
        registers = self.tiling.held("k").registers
        return [bit for bit in self.orders["n"] + self.orders["m"] if bit in registers]

    def sum_across_waves(self, totals: list[Value]) -> list[Value]:
        """This thread's share of the whole sums, in the order of the bits that it keeps."""
        builder, held = self.builder, self.tiling.held("k")
        kept, fixed, _ = self.shares
        splits, registers = self.tiling.wave_bits("k"), self.result_order()
        if not splits:
            return [totals[number(held.registers, at).constant] for at in each(kept, {})]
        traded = registers[len(kept) :]
        inner = kept[: EXCHANGED_BITS - len(traded)]
        cells = inner[:2] + [bit for bit in held.threads if bit] + inner[2:] + traded
        shares = []
        for outer in each(kept[len(inner) :], {}):
            given = each(inner + traded, outer | self.own(held))
            values = [totals[number(held.registers, element).constant] for element in given]
            builder.store(self.local, [number(cells, element) for element in given], values)
            builder.effect("barrier")
            parts = [
                builder.load(
                    self.local, dtypes.float32, [number(cells, at) for at in each(inner, part)]
                )
                for part in each(splits, fixed)
            ]
            shares += [functools.reduce(builder.add, column) for column in zip(*parts, strict=True)]
            builder.effect("barrier")
        return shares

    def finish(self, sums: Mapping[UOp, list[Value]]) -> None:
        kept, fixed, has_share = self.shares
        target, value = self.contraction.store.src
        elements = each(kept, fixed)
        for first in range(0, len(elements), FINISHED_AT_ONCE):
            some = elements[first : first + FINISHED_AT_ONCE]
            rows, in_rows = self.locate(some, "m", self.axes["m"], self.corner["m"])
            columns, in_columns = self.locate(some, "n", self.axes["n"], self.corner["n"])
            points = [self.batch | row | column for row, column in zip(rows, columns, strict=True)]
            for reduction, totals in sums.items():
                for point, total in zip(points, totals[first:], strict=False):
                    narrow = reduction.dtype is not total.dtype
                    point[reduction] = (
                        self.builder.pure("cast", reduction.dtype, total) if narrow else total
                    )
            evaluator = Evaluator(self.parameters, points)
            values = evaluator.values(value, target.dtype)
            indices, gates = evaluator.address(target, in_rows, in_columns, [has_share] * len(some))
            self.builder.store(self.parameters[target.src[0]], indices, values, gates)


class Stage:
    """One operand's way from its buffers, through local memory, to the threads that multiply."""

    def __init__(self, kernel: Kernel, product: Product, axis: str) -> None:
        self.kernel, self.axis, self.k = kernel, axis, product.k
        self.operand = product.operands["mn".index(axis)]
        self.dtype, tiling = kernel.contraction.dtype, kernel.tiling
        along, across, innermost = kernel.orders[axis], kernel.orders["k"], kernel.axes[axis][0]
        if runs_along_k(self.operand, kernel.axes[axis], self.k):
            along, across, innermost = across, along, self.k[0]
        lanes = vector_lanes(self.operand.main, innermost)
        bits = cell_order(tiling, axis, self.dtype.itemsize)
        self.loader = loader(bits, along, across, lanes, tiling.threads, self.dtype.itemsize)
        self.cells = swizzled(bits, self.loader, self.dtype.itemsize)
        self.slice_bits = tiling.unit.layouts[OTHER[axis]].registers + tiling.repeat_bits(axis)

    def cells_of(self, elements: Iterable[Element], copy: Sum) -> list[Sum]:
        m, n, k = map(self.kernel.tiling.side, "mnk")
        start = copy.times((m + n) * k).plus(m * k if self.axis == "n" else 0)
        return [self.kernel.cell(self.cells, element, start) for element in elements]

    def fetch(self, step: Sum) -> Callable[[Sum], None]:
        """Starts the loads of a step's tile. The result stores it, in one of the two copies."""
        kernel, builder, axis = self.kernel, self.kernel.builder, self.axis
        elements = each(self.loader.registers, kernel.own(self.loader))
        sides, _ = kernel.locate(elements, axis, kernel.axes[axis], kernel.corner[axis])
        depths, inside = kernel.locate(elements, "k", self.k, step.times(kernel.tiling.side("k")))
        points = [kernel.batch | side | depth for side, depth in zip(sides, depths, strict=True)]
        evaluator = Evaluator(kernel.parameters, points)
        for load in self.operand.loads:
            evaluator.numbers(load)

        def deposit(copy: Sum) -> None:
            gates, zero = (
                evaluator.gates(self.operand.mask, inside),
                builder.constant(self.dtype, 0),
            )
            values = evaluator.values(self.operand.narrowed(self.dtype), self.dtype)
            masked = [builder.where(*pair, zero) for pair in zip(gates, values, strict=True)]
            builder.store(kernel.local, self.cells_of(elements, copy), masked)

        return deposit

    def clear(self, copy: Sum) -> None:
        builder, elements = (
            self.kernel.builder,
            each(self.loader.registers, self.kernel.own(self.loader)),
        )
        zeros = [builder.constant(self.dtype, 0)] * len(elements)
        builder.store(self.kernel.local, self.cells_of(elements, copy), zeros)

    def read(self, k: Element, copy: Sum) -> list[Value]:
        """This thread's elements of the slice at `k`."""
        kernel = self.kernel
        elements = each(self.slice_bits, kernel.own(kernel.tiling.held(OTHER[self.axis])) | k)
        return kernel.builder.load(kernel.local, self.dtype, self.cells_of(elements, copy))
