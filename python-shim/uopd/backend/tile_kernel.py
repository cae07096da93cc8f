"""Writes the program of a contraction, for a given tiling.

A block computes one tile of the output. It walks along k with two copies of each operand's tile
in local memory. In each step it starts the loads of the next tiles, multiplies the present ones,
and only then applies the fused work to what has arrived and stores it: one barrier a step.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator

from tinygrad.dtype import dtypes

from uopd.backend.tile_block import ZERO, Block, Element, Share, each, number
from uopd.backend.tile_builder import VECTOR_BYTES, Sum, Value
from uopd.backend.tile_contraction import (
    Axes,
    Contraction,
    Operand,
    Product,
    spacing,
    vector_lanes,
)
from uopd.backend.tile_expression import Evaluator
from uopd.backend.tile_layout import (
    OTHER,
    Bit,
    Cells,
    Layout,
    Tiling,
    cell_order,
    loader,
    swizzled,
)

EXCHANGED_BITS = 4  # a thread hands over 16 partial sums at a time
FEW_STEPS = 8  # with no more, it pays to repeat the code of the last step without its loads


def operand_bytes(tiling: Tiling, itemsize: int) -> int:
    return 2 * (tiling.side("m") + tiling.side("n")) * tiling.side("k") * itemsize


def runs_along_k(operand: Operand, side: Axes, k: Axes) -> bool:
    """Whether neighbours in the operand's buffer differ in k, and not in m or n."""
    of_side, of_k = ((spacing(operand.main, axis), -axis.vmax) for axis in (side[0], k[0]))
    return of_k < of_side


class Kernel(Block):
    """With `loads_early`, a step's loads start before its barrier, past which no compiler delays
    them. That suits only a device whose barriers do not wait for loads."""

    def __init__(self, contraction: Contraction, tiling: Tiling, loads_early: bool) -> None:
        self.tiling, self.loads_early = tiling, loads_early
        runs = {
            "m": VECTOR_BYTES // dtypes.float32.itemsize,
            "n": vector_lanes(contraction.store.src[0], contraction.n[0]),
            "k": 1 << sum(axis == "k" for axis, _ in tiling.unit.layouts["n"].registers),
        }
        orders = {axis: tiling.order(axis, run) for axis, run in runs.items()}
        super().__init__(contraction, orders, tiling.threads)
        exchanged = 4 * tiling.threads << EXCHANGED_BITS if tiling.waves.k else 0
        local_bytes = max(operand_bytes(tiling, contraction.dtype.itemsize), exchanged)
        self.local = self.builder.pinned("local", dtypes.float32, local_bytes // 4)
        sums = {p.reduction: self.sum_across_waves(self.sum(p)) for p in contraction.products}
        self.finish(sums, self.share)

    def own(self, layout: Layout) -> Element:
        """The bits that this thread's number fixes."""
        return {bit: at for bit, at in zip(layout.threads, self.thread_bits, strict=True) if bit}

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

        def read(step: Sum) -> Iterator[list[list[Value]]]:
            copy, slices = builder.divide(step, 2)[1], each(tiling.repeat_bits("k"), {})
            return ([stage.read(k, copy) for stage in stages] for k in slices)

        for deposit in [stage.fetch(ZERO) for stage in stages]:
            deposit(ZERO)
        if looped != ZERO:
            with builder.loop(looped) as step:
                if not self.loads_early:
                    builder.effect("barrier")
                deposits = [stage.fetch(builder.divide(step.plus(1), most)[1]) for stage in stages]
                if self.loads_early:
                    builder.effect("barrier")
                totals = self.multiply(read(step), builder.load(sums, dtypes.float32, slots))
                builder.store(sums, slots, totals)
                for deposit in deposits:
                    deposit(builder.divide(step.plus(1), 2)[1])
        if looped != steps:
            builder.effect("barrier")
        rest = read(steps.plus(-1)) if looped != steps else ()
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
    def share(self) -> Share:
        """Waves that differ in k trade their bits for the registers' last."""
        held = self.tiling.held("k")
        fixed, kept = self.own(held), self.result_order()
        splits = [fixed.pop(bit) for bit in self.tiling.wave_bits("k")]
        while splits and kept:
            fixed[kept.pop()] = splits.pop()
        return Share(kept, fixed, self.builder.all(self.builder.less(at, Sum(1)) for at in splits))

    def result_order(self) -> list[Bit]:
        registers = self.tiling.held("k").registers
        return [bit for bit in self.orders["n"] + self.orders["m"] if bit in registers]

    def sum_across_waves(self, totals: list[Value]) -> list[Value]:
        """This thread's share of the whole sums, in the order of the bits that it keeps."""
        builder, held = self.builder, self.tiling.held("k")
        kept, fixed, _ = self.share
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

    def read(self, k: Element, copy: Sum) -> list[Value]:
        """This thread's elements of the slice at `k`."""
        kernel = self.kernel
        elements = each(self.slice_bits, kernel.own(kernel.tiling.held(OTHER[self.axis])) | k)
        return kernel.builder.load(kernel.local, self.dtype, self.cells_of(elements, copy))
