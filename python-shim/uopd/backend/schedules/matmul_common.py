"""Says which matmuls are worth tiling, what a device's matrix units can take, and what
operands and epilogues cost."""

from __future__ import annotations

from typing import NamedTuple

from tinygrad.dtype import DType, dtypes
from tinygrad.uop.ops import Ops, UOp

from uopd.backend.analysis.axes import (
    Axes,
    is_window,
    linear_form,
    points,
    reads_of,
    spacing,
    vector_lanes,
)
from uopd.backend.analysis.bfloat16s import Pairs, count_of, pairs_of
from uopd.backend.analysis.chip import SECTOR_BYTES, VECTOR_BYTES, Chip
from uopd.backend.analysis.kernel import Kernel, UnsupportedError
from uopd.backend.analysis.matmul import Contraction, Operand, separable_contraction
from uopd.backend.ir.layout import UNITS, Unit
from uopd.backend.ir.values import DTYPES
from uopd.backend.schedules.cost import Phase, instructions_in

# Below these, a matmul is bound by memory or by its own start, and no tiling is worth costing.
LEAST_SIDE = 16  # unless an operand is a window, which reads each element many times
LEAST_DEPTH = 8

# Matrix units cut each addition toward zero, so their error grows in step with a sum's length. Up
# to this many terms, it stayed within 2.6 times that of a plain float32 sum on an H100.
LONGEST_SUM = 2048


def large_contraction(kernel: Kernel, chip: Chip) -> Contraction | None:
    """Returns None for a kernel that has no sum, or too few axes to be a matmul. For any other that
    is not to be tiled, it raises UnsupportedError to say why."""
    if len(kernel.axes) < 2 or not kernel.reductions:
        return None
    contraction = separable_contraction(kernel)
    reads = (each.main for matmul in contraction.matmuls for each in matmul.operands)
    side = min(points(contraction.m), points(contraction.n))
    depth = min(points(matmul.k) for matmul in contraction.matmuls)
    wide = chip.pays(side, LEAST_SIDE) or any(map(is_window, reads))
    if not (wide and chip.pays(depth, LEAST_DEPTH)):
        raise UnsupportedError("a side of its matmul is too short")
    if is_too_long(contraction, chip):
        raise UnsupportedError("its float32 sum is too long for the matrix units")
    return contraction


def is_too_long(contraction: Contraction, chip: Chip) -> bool:
    """Says whether a float32 matmul of narrower operands is so long that the matrix units would sum
    it with less than float32's precision."""
    if chip.allows_tf32 or not matrix_unit(contraction.dtype, chip):
        return False
    wide = (each for each in contraction.matmuls if each.dtype is dtypes.float32)
    return any(points(each.k) > LONGEST_SUM for each in wide)


def matrix_unit(dtype: DType, chip: Chip) -> Unit | None:
    """Gives the first of the device's matrix instructions that sums `dtype` in float32."""
    if not chip.uses_matrix_units or (dtype is dtypes.float32 and not chip.allows_tf32):
        return None
    return next(
        (unit for unit in UNITS.values() if chip.multiplies(unit.name, DTYPES[dtype])), None
    )


def pairs_for(contraction: Contraction, chip: Chip) -> Pairs:
    """Gives the products of bfloat16 pieces that make up each of its matmuls."""
    sides = zip(*(matmul.operands for matmul in contraction.matmuls), strict=True)
    left, right = (max(count_of(operand.value) for operand in side) for side in sides)
    return pairs_of(left, right, chip.allows_tf32)


class Traffic(NamedTuple):
    """What one element of an operand takes, if threads load it."""

    instructions: float
    bytes: float
    registers: float
    along_k: bool


def traffic_of(operand: Operand, side: Axes, k: Axes) -> Traffic:
    main, along_k = operand.main, operand.runs_along_k(side, k)
    innermost = k[0] if along_k else side[0]
    lanes = vector_lanes(main, innermost)
    gating = 3 * len(main.src[1].get_valid().ranges) if lanes == 1 else 0
    instructions = instructions_in(operand.value) + (5 + gating) / lanes
    moved = min(max(spacing(main, innermost), 1) * main.dtype.itemsize, SECTOR_BYTES)
    full = [load for load in operand.loads if {*load.ranges} & {*side} and {*load.ranges} & {*k}]
    registers = sum(max(load.dtype.itemsize / 4, 1 / lanes) for load in full)
    return Traffic(instructions, moved * max(len(full), 1), registers, along_k)


def has_aligned_blocks(weights: UOp) -> bool:
    """Says whether blocks of quantised weights start at words. Others take twice the loads, to
    shift them."""
    return all(
        step * read.dtype.itemsize % 4 == 0
        for read in reads_of(weights)
        for term, step in linear_form(read.src[1].get_idx()).items()
        if term.ranges and step > VECTOR_BYTES
    )


def epilogue_work(contraction: Contraction) -> Phase:
    """Gives the work for one result."""
    target, value = contraction.store.src
    outside = value.toposort(gate=lambda uop: uop.op is not Ops.REDUCE)
    reads = [u for u in outside if u.op is Ops.INDEX and u.ranges.keys() == target.ranges.keys()]
    return Phase(
        instructions=instructions_in(value),
        fetched_bytes=sum(read.dtype.itemsize for read in reads),
        written_bytes=target.dtype.itemsize,
    )
