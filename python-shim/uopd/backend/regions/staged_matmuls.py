"""Takes matmuls that are not of plain matrices to Hopper's `wgmma`, by copying what TMA must bring.

registers  A is worked out in registers: a convolution's patches, quantised weights, or any other
           expression. Only B is copied, in the order that suits that.
shifts     A is a convolution's patches, which are an image's own lines from some shift on.
planes     Both operands are float32, and are copied as bfloat16 pieces.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import cast

from tinygrad.dtype import DType
from tinygrad.helpers import ceildiv
from tinygrad.uop.ops import Ops, UOp

from uopd.backend.analysis.axes import (
    Axes,
    in_memory_order,
    is_fixed,
    points,
    split_divided_axes,
    vector_lanes,
)
from uopd.backend.analysis.bfloat16s import PIECE, WHOLE, counts_in, pieces_of
from uopd.backend.analysis.chip import SECTOR_BYTES, Chip
from uopd.backend.analysis.gemv import bytes_per_weight
from uopd.backend.analysis.kernel import Kernel
from uopd.backend.analysis.matmul import Contraction, Operand
from uopd.backend.analysis.matrices import (
    PANEL_BYTES,
    Matrix,
    matrix_of,
    plain_matrix,
    shifted_matrix,
)
from uopd.backend.analysis.numbers import FLOAT, unwidened
from uopd.backend.analysis.packing import packing_of
from uopd.backend.ir.dequantise import has_codes, is_plain
from uopd.backend.ir.layout import log2
from uopd.backend.ir.register_loaders import QUAD, place_in_b
from uopd.backend.ir.values import Program
from uopd.backend.ir.warpgroups import PANEL
from uopd.backend.regions.operand_copies import masked
from uopd.backend.regions.padding import MOST_TAPS, with_padding_counted
from uopd.backend.regions.parts import Draft, Planned, Scratch, flat, kernel_of
from uopd.backend.schedules import ranking
from uopd.backend.schedules.cost import Phase, instructions_in
from uopd.backend.schedules.matmul_common import (
    has_aligned_blocks,
    matrix_unit,
    pairs_for,
)
from uopd.backend.schedules.matmul_warpgroups import Computed, Task, offers

DEQUANTISING = 6  # instructions, for one weight
SHIFTING = 1024  # for each line and step, to shift blocks that do not start at words
PARTS = 2, 4, 8, 16  # among which a long sum may be split

Parts = list[Planned | Draft]


def ways(whole: Contraction, scratch: Scratch, chip: Chip) -> Iterator[tuple[str, Parts]]:
    """Offers each way with its name."""
    matmul, *others = whole.matmuls
    if others or not chip.has_stages or not all(map(is_fixed, matmul.k)):
        return
    is_native = matrix_unit(whole.dtype, chip) is not None
    dtype = whole.dtype if is_native else PIECE
    for contraction in (whole, whole.transposed()):
        (matmul,) = contraction.matmuls
        pairs = WHOLE if is_native else pairs_for(contraction, chip)
        a, b = (unwidened(masked(each, whole.dtype)) for each in matmul.operands)
        of_a, of_b = counts_in(pairs)
        if contraction is whole and not is_native:
            sides = (a, whole.m, of_a), (b, whole.n, of_b)
            (left, first), (right, second) = (
                copied_in_panels(value, side, matmul.k, dtype, count, PANEL, scratch)
                for value, side, count in sides
            )
            for parts in with_split_k(Task(whole, [(left, right)], pairs), "planes", scratch, chip):
                yield "planes", [first, second, *parts]
        if is_native and plain_matrix(matmul.operands[0], contraction.m, matmul.k, dtype):
            continue
        k = in_memory_order(matmul.k, matmul.operands[has_codes(a)].main)
        if has_codes(a):
            packing = packing_of(a, k, log2(QUAD))
            a, b, k = packing.moved(a), packing.moved(b), packing.k
        contraction = replace(contraction, matmuls=(replace(matmul, k=k),))
        if is_native and not has_codes(a):
            yield from (("shifts", parts) for parts in shifted(contraction, b, scratch, chip))
        panel = PANEL_BYTES // dtype.itemsize
        matrix, copy = copied_in_panels(b, contraction.n, k, dtype, of_b, panel, scratch, True)
        task = Task(contraction, [(computed(a, k), matrix)], pairs)
        for parts in with_split_k(task, "wgmma", scratch, chip):
            yield "registers", [copy, *parts]


def shifted(whole: Contraction, b: UOp, scratch: Scratch, chip: Chip) -> Iterator[Parts]:
    """Offers a convolution whose image TMA brings as it lies, shifted for each tap."""
    (matmul,), dtype = whole.matmuls, whole.dtype
    patches = shifted_matrix(matmul.operands[0], whole.m, matmul.k, dtype)
    if patches is None or points(patches.taps) > MOST_TAPS:
        return
    before, matrix = [], plain_matrix(matmul.operands[1], whole.n, matmul.k, dtype)
    if matrix is None:
        panel = PANEL_BYTES // dtype.itemsize
        matrix, copy = copied_in_panels(b, whole.n, matmul.k, dtype, 1, panel, scratch)
        before.append(copy)
    if patches.mask:
        whole, flagging = with_padding_counted(whole, patches, b, scratch)
        before.append(flagging)
    for parts in with_split_k(Task(whole, [(patches, matrix)]), "tma", scratch, chip):
        yield [*before, *parts]


def computed(a: UOp, k: Axes) -> Computed:
    """A wave's load touches eight rows. Quantised weights also hold their scales in registers."""
    if has_codes(a):
        read = bytes_per_weight(a)
        work = Phase(instructions=DEQUANTISING, fetched_bytes=read)
        is_aligned = has_aligned_blocks(a)
        return Computed(a, work, read / 2, is_aligned, 0 if is_aligned else SHIFTING)
    main, loads = Operand(a, ()).main, Operand(a, ()).loads
    read = sum(load.dtype.itemsize for load in loads if k[0] in load.ranges)
    lanes, repeats = vector_lanes(main, k[0]), points(main.ranges) / main.src[0].max_numel()
    gating = instructions_in(main.src[1].get_valid())
    work = Phase(
        instructions=max(instructions_in(a) - gating, 0) + (6 + gating) / lanes,
        near_bytes=SECTOR_BYTES / lanes,
        fetched_bytes=read / max(repeats, 1) ** 0.5,
    )
    return Computed(a, work, max(read / 4, 1 / lanes), lanes > 1 and is_plain(main))


def copied_in_panels(
    value: UOp,
    side: Axes,
    k: Axes,
    dtype: DType,
    pieces: int,
    depth: int,
    scratch: Scratch,
    reorders: bool = False,
) -> tuple[Matrix, Draft]:
    """Copies a value to a matrix that has the pieces of each `depth` terms side by side. Zeros
    fill up the last panel."""
    steps = ceildiv(points(k), depth)
    term = flat(k)
    if points(k) % depth:
        term = UOp.range(steps * depth, -1)
        moves = {axis: term // points(k[:at]) % points([axis]) for at, axis in enumerate(k)}
        value = (term < points(k)).where(value.substitute(moves, walk=True), 0)
    batch = in_memory_order(value.ranges.keys() - {*side, *term.ranges}, Operand(value, ()).main)
    line = UOp.range(steps * depth * pieces, -2)
    whole = scratch.lines(dtype, (line,), (*side, *batch))

    def build() -> Kernel:
        place = place_in_b(term, dtype) if reorders else term
        if pieces > 1:
            place += term // depth * depth * (pieces - 1)
        values = pieces_of(value, pieces) if pieces > 1 else [value.cast(dtype)]
        places = [(place + number * depth).simplify() for number in range(pieces)]
        cells = [whole.substitute({line: each}, walk=True) for each in places]
        stores = UOp.group(*(cell.store(each) for cell, each in zip(cells, values, strict=True)))
        stores = split_divided_axes(stores)  # so that each thread can store vectors
        return kernel_of(*(stores.src if pieces > 1 else [stores]))

    first_piece = whole.substitute({line: term}, walk=True)
    return matrix_of(Operand(whole, ()), side, (line,), dtype), Draft(first_piece, build)


def with_split_k(task: Task, family: str, scratch: Scratch, chip: Chip) -> Iterator[Parts]:
    """Offers the task in its best plan; and if that leaves workgroups idle, with its sum split."""
    whole, (matmul,) = task.contraction, task.contraction.matmuls
    if (unsplit := planned(task, family, chip)) is None:
        return
    yield [unsplit]
    for count in PARTS:
        divides = points(matmul.k) % (count * task.panel) == 0
        if not divides or not chip.pays(8 * chip.workgroups, count * whole.tiles(128, 64)):
            continue
        part, total = UOp.range(count, -3), UOp(Ops.NOOP, FLOAT)
        axes = in_memory_order(matmul.reduction.ranges, whole.store.src[0])
        sums = scratch.array(FLOAT, (*axes, part))
        parts = (sums.substitute({part: UOp.const(number)}) for number in range(count))
        added = {matmul.reduction: UOp.usum(*parts).cast(matmul.reduction.dtype)}
        matmuls, batch = (replace(matmul, reduction=total),), (part, *whole.batch)
        split = replace(whole, store=sums.store(total), matmuls=matmuls, batch=batch)
        if first := planned(task._replace(contraction=split, part=part), family, chip):
            adding = functools.partial(kernel_of, whole.store.substitute(added))
            yield [first, Draft(whole.store.src[0], adding)]


def planned(task: Task, family: str, chip: Chip) -> Planned | None:
    whole = task.contraction
    for name, work, write in ranking.ranked(offers(task, family, chip), chip):
        batch = (axis for axis in whole.batch if axis is not task.part)
        axes = *batch, *whole.m, *whole.n, *whole.matmuls[0].k
        return Planned(name, work, axes, 2, cast("Callable[[], Program]", write))
    return None
