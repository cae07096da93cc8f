"""Schedules a contraction of plain matrices, whose staging the wire's `product` op leaves to the
device."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from tinygrad.dtype import DType, dtypes
from tinygrad.uop.ops import Ops, UOp

from uopd.backend.analysis.axes import Axes, conjuncts, points, reads_of, stride_of
from uopd.backend.analysis.chip import THREADS, VECTOR_BYTES, Chip
from uopd.backend.analysis.contraction import Contraction, Operand
from uopd.backend.analysis.kernel import Kernel, UnsupportedError
from uopd.backend.ir.block import Block
from uopd.backend.ir.expression import Evaluator
from uopd.backend.ir.layout import Layout, log2
from uopd.backend.ir.tile import Carried
from uopd.backend.ir.values import Program, Sum, Value
from uopd.backend.schedules import tile_cost
from uopd.backend.schedules.cost import FETCHED_BYTES, Candidate
from uopd.backend.schedules.tiles import large_contraction, matrix_unit

# As in docs/programs.md.
RUN = 8  # neighbouring sums that a thread holds
MOST_DEPTH = 1 << 20
SHAPES = [(128, 256), (256, 128), (128, 128), (64, 256), (64, 128)]

STEP = 64  # along k
START_CYCLES = 4000  # to fill the stages, and to hand over the sums


class Matrix(NamedTuple):
    buffer: UOp
    start: list[UOp]  # the terms of its first element's index
    side: Axes
    k: Axes
    strides: tuple[int, int]


def matrix_of(operand: Operand, side: Axes, k: Axes, dtype: DType, chip: Chip) -> Matrix:
    """Raises UnsupportedError unless the device can copy the operand in vectors."""
    read = operand.narrowed(dtype)
    if read.op is not Ops.INDEX or operand.mask or points(k) > MOST_DEPTH:
        raise UnsupportedError("an operand is computed")
    buffer, index = read.src
    if buffer.dtype is not dtype or conjuncts(index.get_valid()) or reads_of(index):
        raise UnsupportedError("an operand is padded or gathered")
    strides = stride_of(read, side) or 0, stride_of(read, k) or 0
    start = [t for t in index.get_idx().split_uop(Ops.ADD) if t.ranges.keys().isdisjoint(side + k)]
    # AMD's schedule is slow for a matrix that runs across k.
    if not all(strides) or (strides[1] if chip.is_amd else min(strides)) != 1:
        raise UnsupportedError("an operand is no matrix with a stride of 1")
    steps = max(strides), *(term.const_factor() for term in start)
    if any(step * dtype.itemsize % VECTOR_BYTES for step in steps):
        raise UnsupportedError("an operand's lines are not aligned")
    return Matrix(buffer, start, side, k, strides)


def candidates(kernel: Kernel, chip: Chip) -> Iterator[Candidate]:
    if not chip.staging_bytes or (contraction := large_contraction(kernel)) is None:
        return
    dtype, sides = contraction.dtype, (contraction.m, contraction.n)
    if dtype is dtypes.float32 or matrix_unit(dtype, chip) is None:
        raise UnsupportedError("its operands are not both half or both bfloat16")
    matrices = [
        [matrix_of(*pair, each.k, dtype, chip) for pair in zip(each.operands, sides, strict=True)]
        for each in contraction.products
    ]
    for m, n in SHAPES:
        if len(matrices) * m * n <= tile_cost.MOST_SUMS * THREADS:
            writing = partial(write, contraction, matrices, m, n)
            yield Candidate(f"product_{m}x{n}", cycles(contraction, m, n, chip), writing)


def cycles(contraction: Contraction, m: int, n: int, chip: Chip) -> float:
    """A step's copies and its multiplying overlap."""
    steps = sum(tile_cost.tiles_along(each.k, STEP) for each in contraction.products)
    fetching = (m + n) * contraction.dtype.itemsize / FETCHED_BYTES
    step = tile_cost.STEP_CYCLES + STEP * max(m * n / chip.matrix_multiply_adds, fetching)
    block = START_CYCLES + tile_cost.writing_cycles(contraction, m, n) + steps * step
    return tile_cost.rounds(contraction, m, n, chip.workgroups) * block


def write(contraction: Contraction, matrices: list[list[Matrix]], m: int, n: int) -> Program:
    rows, columns = ([(axis, i) for i in range(log2(side))] for axis, side in (("m", m), ("n", n)))
    sides = contraction.batch, contraction.m, contraction.n
    block = Block(*sides, {"m": rows, "n": columns}, THREADS)
    builder, bits = block.builder, columns + rows
    run, last = log2(RUN), log2(RUN * THREADS)
    share, tiles = block.share(Layout([*bits[run:last]], bits[:run] + bits[last:])), {}
    for product, pair in zip(contraction.products, matrices, strict=True):
        operands = [declare(block, matrix) for matrix in pair]
        sums = Carried(builder, share)
        place = (builder.integer(block.place[axis]) for axis in "mn")
        builder.effect("product", sums.memory, *operands, *place, m, n)
        tiles[product.reduction] = sums.read()
    block.store(contraction.store, tiles)
    return builder.program


def declare(block: Block, matrix: Matrix) -> Value:
    builder, (buffer, terms, side, k, strides) = block.builder, matrix
    start, evaluator = Sum(), Evaluator(builder, [block.batch])
    for term in terms:
        start = start.plus(evaluator.sums(term)[0])
    reach = (points(side) - 1) * strides[0] + (points(k) - 1) * strides[1]
    if buffer.max_numel() >= 2**31 or not start.within(0, buffer.max_numel() - 1 - reach):
        raise UnsupportedError("an operand cannot be proved to lie within its buffer")
    numbers = map(builder.integer, (start, block.extent(side), block.extent(k)))
    return builder.pinned("matrix", dtypes.void, builder.parameter(buffer), *numbers, *strides)
