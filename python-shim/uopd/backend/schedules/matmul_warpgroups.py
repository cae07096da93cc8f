"""Schedules a matmul on Hopper's `wgmma`.

TMA brings B, and A too if that is a plain or a shifted matrix. Any other A is worked out in
registers. regions/staged_matmuls.py prepares all but plain matrices. Blocks are persistent, so the
next tile's operands arrive during this one's epilogue.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

from tinygrad.dtype import DType
from tinygrad.helpers import ceildiv
from tinygrad.uop.ops import UOp

from uopd.backend.analysis.axes import points, size
from uopd.backend.analysis.bfloat16s import CUTTING, WHOLE, Pairs, counts_in
from uopd.backend.analysis.chip import Chip
from uopd.backend.analysis.kernel import Kernel, UnsupportedError
from uopd.backend.analysis.matmul import Contraction, Matmul
from uopd.backend.analysis.matrices import (
    PANEL_BYTES,
    Matrix,
    Shifted,
    matrix_of,
)
from uopd.backend.ir.epilogue import Results, narrowed
from uopd.backend.ir.mma import Totals, WarpgroupAccumulator
from uopd.backend.ir.operand import (
    ShiftedLoader,
    Slicing,
    TileLoader,
    TmaLoader,
)
from uopd.backend.ir.pipeline import Job, Steps
from uopd.backend.ir.register_loaders import WarpgroupLoader
from uopd.backend.ir.tile import ZERO, number
from uopd.backend.ir.values import Program, Sum, Value
from uopd.backend.ir.warpgroups import (
    LINES,
    MOST_COLUMNS,
    PANEL,
    ROW_BITS,
    STAGED_BYTES,
    USUAL_STAGED_BYTES,
    WARPGROUPS,
    Warpgroups,
)
from uopd.backend.schedules.cost import Candidate, Phase, Work
from uopd.backend.schedules.matmul import MatmulBlock, write
from uopd.backend.schedules.matmul_common import epilogue_work, large_contraction, matrix_unit

MOST_MATMULS, MOST_LINES, MOST_SLOTS = 2, 256, 6
MOST_HELD = 96  # of a thread's 128 registers, for its sums and its part of A
MOST_HELD_IN_DEEP_STEPS = 84  # which have more addresses and gates to hold
# A warpgroup waits for its slot, to hand that back, and for its wgmmas. Counted as barriers:
STEP_WAITS, BYTES_OF_B_IN_A_WAIT, PANELS_IN_A_WAIT = 3, 8192, 16
PIECES_WAITS = 3  # for each slice, while its products are summed in turn and added
START = Phase(trips=5)  # to find the tensor maps, and fill the first slots


class Computed(NamedTuple):
    """An A that threads work out. The `work` and the `registers` are those for one element."""

    value: UOp
    work: Phase
    registers: float
    may_prefetch: bool
    each_step: float = 0  # more instructions for each line, however deep the step


Source = Matrix | Shifted | Computed


class Task(NamedTuple):
    """A contraction, with A and B of each matmul as the loaders take them. Blocks that differ in
    the axis `part`, which is in the batch, share out each sum."""

    contraction: Contraction
    operands: Sequence[tuple[Source, Matrix]]
    pairs: Pairs = WHOLE
    part: UOp | None = None

    @property
    def dtype(self) -> DType:
        return self.operands[0][1].buffer.dtype

    @property
    def panel(self) -> int:
        return PANEL_BYTES // self.dtype.itemsize

    @property
    def sums_afresh(self) -> bool:
        """Says whether products take registers of their own, before they are added to the sums."""
        is_gated = any(isinstance(a, Shifted) and a.mask for a, _ in self.operands)
        return is_gated or self.pairs != WHOLE

    def length(self, matmul: Matmul) -> int:
        """Counts the terms that one block sums."""
        return points(matmul.k) // (1 if self.part is None else size(self.part))


class Plan(NamedTuple):
    m: int
    n: int
    depth: int  # of a step
    slice_depth: int
    prefetches: bool = False  # whether an A that threads work out is loaded a step ahead
    slots: int = 0

    def __str__(self) -> str:
        ahead = f"_ahead{self.slice_depth}" if self.prefetches else ""
        return f"{self.m}x{self.n}x{self.depth}{ahead}"

    @property
    def columns(self) -> int:
        """Says how many a warpgroup sums."""
        return self.n * self.m // LINES // WARPGROUPS

    def slot_bytes(self, task: Task) -> int:
        of_a, of_b = counts_in(task.pairs)
        lines = (self.n * of_b + self.m * of_a * is_staged(a) for a, _ in task.operands)
        return sum(lines) * self.depth * task.dtype.itemsize


def is_staged(source: Source) -> bool:
    return not isinstance(source, Computed)


def candidates(kernel: Kernel, chip: Chip) -> Iterator[Candidate]:
    if not chip.has_stages or (contraction := large_contraction(kernel, chip)) is None:
        return
    dtype, operands = contraction.dtype, []
    if matrix_unit(dtype, chip) is None or len(contraction.matmuls) > MOST_MATMULS:
        raise UnsupportedError("the matrix units do not take its operands, or it has too many")
    for matmul in contraction.matmuls:
        a, b = matmul.operands
        left = matrix_of(a, contraction.m, matmul.k, dtype)
        operands.append((left, matrix_of(b, contraction.n, matmul.k, dtype)))
    yield from offers(Task(contraction, operands), "tma", chip)


def offers(task: Task, family: str, chip: Chip) -> Iterator[Candidate]:
    whole, epilogue = task.contraction, epilogue_work(task.contraction)
    for plan in plans(task):
        steps = sum(ceildiv(task.length(matmul), plan.depth) for matmul in whole.matmuls)
        looping = (phase.times(steps) for phase in phases_of_step(task, plan))
        phases = *looping, epilogue.times(plan.m * plan.n)
        work = Work(chip, whole.tiles(plan.m, plan.n), phases, START)
        yield Candidate(f"{family}_{plan}", work, functools.partial(program, task, plan, work))


def plans(task: Task) -> Iterator[Plan]:
    """Yields those whose registers and stages fit."""
    length = min(map(task.length, task.contraction.matmuls))
    runs_across = any(b.strides[1] != 1 for _, b in task.operands)
    widths = 8, *range(16, MOST_COLUMNS + 1, 16)
    for across, columns, depths in itertools.product((2, 1, 4), widths, depths_of(task)):
        plan = Plan(LINES * WARPGROUPS // across, across * columns, *depths)
        is_in_panels = plan.n % PANEL == 0 and (across == 1 or columns.bit_count() == 1)
        if plan.n > MOST_LINES or (runs_across and not is_in_panels) or spills(task, plan):
            continue
        if columns == MOST_COLUMNS and plan.depth > task.panel:  # it has more use for more slots
            continue
        slot = plan.slot_bytes(task)
        slots = max(USUAL_STAGED_BYTES // slot, min(STAGED_BYTES // slot, 3))
        if slots >= 2:
            yield plan._replace(slots=min(slots, MOST_SLOTS, ceildiv(length, plan.depth)))


def depths_of(task: Task) -> list[tuple[int, int, bool]]:
    """Lists depths of a step, each with that of its slices, and whether A is prefetched. A small
    tile needs a deep step, to be worth its waits."""
    panel, is_whole = task.panel, task.pairs == WHOLE
    channels = (points(a.matrix.k) for a, _ in task.operands if isinstance(a, Shifted))
    length = math.gcd(*map(task.length, task.contraction.matmuls), *channels)
    depths = [panel, *(depth for depth in (2 * panel, 4 * panel) if length % depth == 0)]
    a, _ = task.operands[0]
    if not isinstance(a, Computed):
        return [(depth, depth if is_whole else panel, False) for depth in depths]
    ways = [(panel if is_whole else panel // 2, False)]
    if a.may_prefetch:
        ways += [(panel, True)] if is_whole else [(panel, True), (panel // 2, True)]
    return [(depth, *way) for depth in depths for way in ways]


def spills(task: Task, plan: Plan) -> bool:
    (a, _), in_pieces = task.operands[0], task.pairs != WHOLE
    sums = plan.columns / 2 * (len(task.operands) + task.sums_afresh)
    if not isinstance(a, Computed):
        return sums > MOST_COLUMNS / 2
    loaded = a.registers * plan.depth / 2
    pieces = counts_in(task.pairs)[0] * plan.slice_depth / 4 if in_pieces else 0
    return sums + loaded + pieces > (
        MOST_HELD_IN_DEEP_STEPS if plan.depth > task.panel else MOST_HELD
    )


def phases_of_step(task: Task, plan: Plan) -> list[Phase]:
    """Threads that work out A do that before they multiply."""
    a, b = task.operands[0]
    panels = plan.depth // task.panel if b.strides[1] == 1 else plan.n // PANEL  # each a TMA copy
    read = len(task.pairs) * plan.depth * task.dtype.itemsize  # of each line, by all the wgmmas
    slices = plan.depth // plan.slice_depth
    multiplying = Phase(
        multiply_adds=plan.m * plan.n * read / 2,
        instructions=task.sums_afresh * min(len(task.pairs), 3) * plan.m * plan.n * slices,
        near_bytes=WARPGROUPS * (plan.columns + LINES * is_staged(a)) * read,
        fetched_bytes=plan.slot_bytes(task) / len(task.operands),
        trips=2 / plan.slots**2,
        barriers=STEP_WAITS
        + plan.columns * read / BYTES_OF_B_IN_A_WAIT
        + panels / PANELS_IN_A_WAIT,
    )
    if not isinstance(a, Computed):
        return [multiplying]
    cutting = CUTTING[counts_in(task.pairs)[0]] + a.each_step / plan.depth
    own = a.work._replace(instructions=a.work.instructions + cutting)
    trips = 0 if plan.prefetches else 1
    waits = Phase(barriers=PIECES_WAITS * slices * (task.pairs != WHOLE))
    return [own.times(LINES * WARPGROUPS * plan.depth)._replace(trips=trips), waits, multiplying]


def program(task: Task, plan: Plan, work: Work) -> Program:
    return write(task.contraction, Block(task, plan, work))


class Block(Warpgroups, MatmulBlock[Value]):
    def __init__(self, task: Task, plan: Plan, work: Work) -> None:
        super().__init__()
        self.task, self.plan, whole = task, plan, task.contraction
        # The shorter side changes fastest, so that the cache holds what runs at one time.
        sides = sorted((("m", whole.m, plan.m), ("n", whole.n, plan.n)), key=lambda s: points(s[1]))
        counts = {name: self.tile_count(axes, side) for name, axes, side in sides}
        counts["batch"] = self.extent(whole.batch)
        self.deal(whole.batch, counts, work.cycles_of_block, work.chip)
        across, down = self.builder.divide(self.warpgroup, plan.m // LINES)
        self.own = {"m": down.times(LINES), "n": across.times(plan.columns)}

    def loaders(self, matmul: Matmul) -> tuple[TileLoader[Value], TileLoader[Value]]:
        a, b = self.task.operands[self.task.contraction.matmuls.index(matmul)]
        return self.loader(matmul, a, "m"), self.loader(matmul, b, "n")

    def loader(self, matmul: Matmul, operand: Source, axis: str) -> TileLoader[Value]:
        task, plan, own, side = self.task, self.plan, self.own[axis], getattr(self.plan, axis)
        pieces = counts_in(task.pairs)["mn".index(axis)]
        slicing = Slicing(task.dtype, pieces, plan.depth, plan.slice_depth)

        def corner(job: Job, step: Sum, line: Sum = ZERO) -> tuple[Sum, Sum]:
            part = ZERO if task.part is None else cast(Sum, job.batch[task.part])
            term = step.times(plan.depth).plus(part, task.length(matmul))
            return line.plus(job.place[axis], side), term

        if isinstance(operand, Matrix):
            return TmaLoader(self, operand, plan.slots, side, slicing, corner, own)
        if isinstance(operand, Shifted):
            staging = plan.slots, side, slicing, corner, own
            return ShiftedLoader(self, operand, task.contraction.m, plan.columns, *staging)
        sides, own_corner = (task.contraction.m, matmul.k), functools.partial(corner, line=own)
        stepping = ceildiv(task.length(matmul), plan.depth), plan.prefetches
        return WarpgroupLoader(self, operand.value, *sides, slicing, own_corner, *stepping)

    def steps(self, matmul: Matmul) -> Steps:
        if self.task.part is None:
            return Steps(self.tile_count(matmul.k, self.plan.depth))
        return Steps(Sum(self.task.length(matmul) // self.plan.depth))

    def accumulator(self) -> WarpgroupAccumulator:
        plan, slices = self.plan, self.plan.depth // self.plan.slice_depth
        sums = WarpgroupAccumulator(
            self.builder, plan.columns, plan.slice_depth, self.task.pairs, slices
        )
        sums.fill(0)
        return sums

    def results(self, job: Job, matmul: Matmul, sums: Totals) -> Results:
        store, along = self.task.contraction.store, self.task.contraction.n[0]
        top, left = (
            self.own[axis].plus(job.place[axis], getattr(self.plan, axis)) for axis in "mn"
        )
        sums = narrowed(self.builder, store, matmul.reduction, sums)
        found = Results([], [], [])
        for value, element, column in self.for_storing(sums, store.src[0], along):
            found.sums.append(value)
            found.rows.append(number(ROW_BITS, element, top.plus(self.wave, 16)))
            found.columns.append(left.plus(column))
        return found
