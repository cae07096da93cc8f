"""Schedules a matmul on Hopper's `wgmma`.

TMA brings B, and A too if that is a plain matrix. Any other A is worked out in registers, after
regions/staged_matmuls.py has copied B to suit it. Blocks are persistent, so the next tile's
operands arrive during this one's epilogue.
"""

from __future__ import annotations

import functools
import itertools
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
from uopd.backend.analysis.matrices import Matrix, matrix_of
from uopd.backend.ir.epilogue import Results, narrowed
from uopd.backend.ir.mma import Sums, WarpgroupAccumulator
from uopd.backend.ir.operand import RegisterLoader, Slicing, TileLoader, TmaLoader
from uopd.backend.ir.pipeline import Job, Steps
from uopd.backend.ir.tile import ZERO, number
from uopd.backend.ir.values import Program, Sum, Value
from uopd.backend.ir.warpgroups import (
    LINES,
    MOST_COLUMNS,
    PANEL,
    PANEL_BYTES,
    ROW_BITS,
    STAGED_BYTES,
    USUAL_STAGED_BYTES,
    WARPGROUPS,
    Warpgroups,
)
from uopd.backend.schedules.cost import Candidate, Phase, Work
from uopd.backend.schedules.matmul import MatmulBlock, write
from uopd.backend.schedules.matmul_kinds import epilogue_of, large_contraction, matrix_unit

MOST_MATMULS, MOST_LINES, MOST_SLOTS = 2, 256, 6
MOST_HELD = 96  # of a thread's 128 registers, for its sums and its part of A
START = Phase(trips=5)  # to find the tensor maps, and fill the first slots


class Computed(NamedTuple):
    """An A that threads work out. The `work` and the `registers` are those for one element."""

    value: UOp
    work: Phase
    registers: float


class Task(NamedTuple):
    """A contraction, with A and B of each matmul as the loaders take them. Blocks that differ in
    the axis `part`, which is in the batch, share out each sum."""

    contraction: Contraction
    operands: Sequence[tuple[Matrix | Computed, Matrix]]
    pairs: Pairs = WHOLE
    part: UOp | None = None

    @property
    def dtype(self) -> DType:
        return self.operands[0][1].buffer.dtype

    @property
    def panel(self) -> int:
        return PANEL_BYTES // self.dtype.itemsize

    def length(self, matmul: Matmul) -> int:
        """Counts the terms that one block sums."""
        return points(matmul.k) // (1 if self.part is None else size(self.part))


class Plan(NamedTuple):
    m: int
    n: int
    depth: int  # of a step
    slice_depth: int
    slots: int = 0

    @property
    def columns(self) -> int:
        """Says how many a warpgroup sums."""
        return self.n * self.m // LINES // WARPGROUPS

    def slot_bytes(self, task: Task) -> int:
        of_a, of_b = counts_in(task.pairs)
        lines = (self.n * of_b + self.m * of_a * isinstance(a, Matrix) for a, _ in task.operands)
        return sum(lines) * self.depth * task.dtype.itemsize


def candidates(kernel: Kernel, chip: Chip) -> Iterator[Candidate]:
    if not chip.has_stages or (contraction := large_contraction(kernel, chip)) is None:
        return
    dtype, operands = contraction.dtype, []
    if matrix_unit(dtype, chip) is None or len(contraction.matmuls) > MOST_MATMULS:
        raise UnsupportedError("the matrix units do not take its operands, or it has too many")
    for matmul in contraction.matmuls:
        sides = zip(matmul.operands, (contraction.m, contraction.n), strict=True)
        a, b = (matrix_of(operand, side, matmul.k, dtype) for operand, side in sides)
        operands.append((a, b))
    yield from offers(Task(contraction, operands), "tma", chip)


def offers(task: Task, family: str, chip: Chip) -> Iterator[Candidate]:
    whole, epilogue = task.contraction, epilogue_of(task.contraction)
    for plan in plans(task):
        steps = sum(ceildiv(task.length(matmul), plan.depth) for matmul in whole.matmuls)
        phases = step_of(task, plan).times(steps), epilogue.times(plan.m * plan.n)
        work = Work(chip, whole.tiles(plan.m, plan.n), phases, START)
        writing = functools.partial(program, task, plan, work)
        yield Candidate(f"{family}_{plan.m}x{plan.n}x{plan.depth}", work, writing)


def plans(task: Task) -> Iterator[Plan]:
    """Yields those whose registers and stages fit. Pieces of A in registers take half a panel."""
    (a, _), panel, matmuls = task.operands[0], task.panel, task.contraction.matmuls
    length, pieces = min(map(task.length, matmuls)), counts_in(task.pairs)[0]
    depths, slice_depth = [panel], panel
    if isinstance(a, Computed):
        depths += [depth for depth in (2 * panel, 4 * panel) if length % depth == 0]
        slice_depth = panel if task.pairs == WHOLE else panel // 2
    runs_across = any(b.strides[1] != 1 for _, b in task.operands)
    sizes = (2, 1, 4), (8, *range(16, MOST_COLUMNS + 1, 16)), depths
    for across, columns, depth in itertools.product(*sizes):
        plan = Plan(LINES * WARPGROUPS // across, across * columns, depth, slice_depth)
        held = columns / 2 * (len(matmuls) + (task.pairs != WHOLE))
        if isinstance(a, Computed):
            held += a.registers * depth / 2 + (
                pieces * slice_depth / 4 if task.pairs != WHOLE else 0
            )
        is_in_panels = plan.n % PANEL == 0 and (across == 1 or columns.bit_count() == 1)
        if held > (MOST_HELD if isinstance(a, Computed) else MOST_COLUMNS / 2):
            continue
        slot = plan.slot_bytes(task)
        slots = max(USUAL_STAGED_BYTES // slot, min(STAGED_BYTES // slot, 3))
        if slots >= 2 and plan.n <= MOST_LINES and (is_in_panels or not runs_across):
            yield plan._replace(slots=min(slots, MOST_SLOTS, ceildiv(length, depth)))


def step_of(task: Task, plan: Plan) -> Phase:
    (a, _), itemsize = task.operands[0], task.dtype.itemsize
    read = len(task.pairs) * plan.depth * itemsize  # for each line, by all the wgmmas
    own = Phase(near_bytes=read / plan.depth, trips=1 / plan.slots)
    if isinstance(a, Computed):
        cutting = CUTTING * (counts_in(task.pairs)[0] - 1)
        own = a.work._replace(instructions=a.work.instructions + cutting, trips=1)
    elements, slices = LINES * WARPGROUPS * plan.depth, plan.depth // plan.slice_depth
    adding = 0 if task.pairs == WHOLE else 3 * plan.m * plan.n * slices
    staged = plan.slot_bytes(task) / len(task.operands)
    return Phase(
        multiply_adds=plan.m * plan.n * read / 2,
        instructions=elements * own.instructions + adding,
        near_bytes=elements * own.near_bytes + WARPGROUPS * plan.columns * read,
        fetched_bytes=staged + plan.m * plan.depth * own.fetched_bytes,
        trips=own.trips,
        barriers=slices * min(len(task.pairs), 2),
    )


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

    def loader(self, matmul: Matmul, operand: Matrix | Computed, axis: str) -> TileLoader[Value]:
        task, plan, own, side = self.task, self.plan, self.own[axis], getattr(self.plan, axis)
        pieces = counts_in(task.pairs)["mn".index(axis)]
        slicing = Slicing(task.dtype, pieces, plan.depth, plan.slice_depth)

        def corner(job: Job, step: Sum, line: Sum = ZERO) -> tuple[Sum, Sum]:
            part = ZERO if task.part is None else cast(Sum, job.batch[task.part])
            term = step.times(plan.depth).plus(part, task.length(matmul))
            return line.plus(job.place[axis], side), term

        if isinstance(operand, Matrix):
            return TmaLoader(self, operand, plan.slots, side, slicing, corner, own)
        sides, own_corner = (task.contraction.m, matmul.k), functools.partial(corner, line=own)
        return RegisterLoader(self, operand.value, *sides, slicing, own_corner)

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

    def results(self, job: Job, matmul: Matmul, sums: Sums) -> Results:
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
