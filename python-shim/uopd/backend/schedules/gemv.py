"""Schedules a GEMV for the GPU: one input, or a few, times weights that are read once. A language
model's token is the usual case, and its weights may be quantised.

Each thread keeps one piece of the input in registers, and passes over the same piece of many rows.
With rows of 4,096 weights and pieces of 32, a row is shared by 128 threads, so a block has four
such groups. A thread prefetches several rows at once, and the first of them before it needs the
input. Threads add up their parts by shuffles, and then through local memory.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tinygrad.helpers import ceildiv, round_up
from tinygrad.uop.ops import Ops, UOp, identity_element

from uopd.backend.analysis.axes import points, spacing
from uopd.backend.analysis.chip import LOCAL_BYTES, THREADS, WAVE, Chip
from uopd.backend.analysis.gemv import Gemv, Projection, gemv_of, selecting_bits, trailing_zeros
from uopd.backend.analysis.kernel import Kernel, UnsupportedError
from uopd.backend.analysis.numbers import FLOAT
from uopd.backend.ir.codes import DotProducts, guarded
from uopd.backend.ir.dequantise import Dequantiser, has_codes
from uopd.backend.ir.expression import Evaluator, Number
from uopd.backend.ir.fields import Fetch, Prefetcher, Reader
from uopd.backend.ir.grid import Grid
from uopd.backend.ir.layout import log2
from uopd.backend.ir.tile import ZERO, Registers
from uopd.backend.ir.values import Program, Sum, Value
from uopd.backend.schedules.cost import Candidate, Phase, Work
from uopd.backend.schedules.reduce import power_below

PIECE = 32  # weights of a row that a thread takes
IN_FLIGHT = 80  # bytes of weights that it loads at once
FEW_ROUNDS = 16  # with no more, it loads half of that: the code is shorter, and starts sooner
INSTRUCTIONS = 9  # the cost of one weight
GAP = 4  # floats of padding after each piece of the input in local memory


@dataclass(frozen=True)
class Plan:
    piece: int  # weights of a row that a thread takes
    pieces: int  # of a row
    lanes: int  # threads that share a row
    held: int  # rows that a thread takes at once: a bundle
    bundles: int  # of a block

    @property
    def groups(self) -> int:
        """Counts the groups of `lanes` threads in a block, each of which takes a bundle at once."""
        return THREADS // self.lanes

    @property
    def threads(self) -> int:
        return self.groups * self.lanes

    @property
    def rounds(self) -> int:
        return ceildiv(self.bundles, self.groups)

    @property
    def passes(self) -> int:
        """Counts a block's passes over its rows: several if a row has more pieces than threads."""
        return ceildiv(self.pieces, self.lanes)

    @property
    def parts(self) -> int:
        """Counts the parts of each sum that are left after the shuffles."""
        return self.passes * ceildiv(self.lanes, WAVE)


def is_plain(projection: Projection) -> bool:
    """Says whether the weights are wide enough to share no scales. A thread then takes less of each
    row and more rows, and each of its vectors lies beside its neighbour's."""
    return projection.bytes_per_weight >= 2


def evenly(count: int, most: int) -> int:
    """Returns the size of a share, if `count` is dealt into the fewest shares of at most `most`."""
    shares = ceildiv(count, most)
    return int(ceildiv(count, shares))


def plan_of(gemv: Gemv, workgroups: int) -> Plan:
    if all(map(is_plain, gemv.projections)):
        piece, in_flight = PIECE // 2, 2 * IN_FLIGHT
    else:
        piece, in_flight = PIECE, IN_FLIGHT
    piece = min(piece, 1 << trailing_zeros(gemv.depth))
    pieces = gemv.depth // piece
    at_once = evenly(pieces, THREADS)
    lanes = round_up(at_once, WAVE) if at_once > WAVE else 1 << log2(at_once)
    groups = THREADS // lanes

    members = points(gemv.batch) * points(gemv.tokens)
    own_rows = ceildiv(points(gemv.rows), max(workgroups // members, 1))  # of a workgroup
    weight_bytes = sum(projection.bytes_per_weight for projection in gemv.projections)
    if own_rows * piece * weight_bytes <= FEW_ROUNDS * groups * in_flight:
        in_flight //= 2
    most_held = power_below(in_flight / (piece * weight_bytes))
    held = min(most_held, 1 << log2(ceildiv(own_rows, groups)))

    # In the epilogue a thread stores at most one result.
    most_rounds = max(lanes // points(gemv.copies) // held, 1)
    bundles = evenly(ceildiv(own_rows, held), most_rounds * groups)
    return Plan(piece, pieces, lanes, held, bundles)


def register_bits(projection: Projection, plan: Plan) -> list[int]:
    """Returns the bits of k in which a thread's weights differ. They are chosen so that it takes
    whole bytes, and whole vectors."""
    available = range(trailing_zeros(plan.piece * plan.pieces))
    rest = (2, *available[::-1]) if is_plain(projection) else available
    wanted = [0, 1, *selecting_bits(projection.weights, projection.k), *rest]
    ordered = [bit for bit in dict.fromkeys(wanted) if bit in available]
    return sorted(ordered[: log2(plan.piece)])


class Writer(Grid):
    def __init__(self, kernel: Kernel, gemv: Gemv, plan: Plan) -> None:
        super().__init__()
        self.kernel, self.gemv, self.plan = kernel, gemv, plan
        builder = self.builder
        self.rows = points(gemv.rows)
        self.last_bundle = (self.rows - 1) // plan.held
        token = builder.grid(0, self.extent(gemv.tokens))
        block = builder.grid(1, Sum(self.last_bundle // plan.bundles + 1))
        member = builder.grid(2, self.extent(gemv.batch))
        self.at = self.point(gemv.tokens, token) | self.point(gemv.batch, member)
        self.first = block.times(plan.bundles)
        self.own = self.thread(token.plus(block).plus(member), plan.threads)
        self.group, self.lane = builder.divide(self.own, plan.lanes)
        self.cells = plan.rounds * plan.groups * plan.held * len(gemv.projections)
        self.parts = builder.pinned("local", FLOAT, plan.parts * self.cells)
        self.reader = Reader(builder)
        self.partials: dict[Value, Value] = {}  # the local memory for each thread's part
        self.statistics: dict[UOp, Value] = {}  # those that are finished

    def write(self) -> Program:
        builder, plan, gemv = self.builder, self.plan, self.gemv
        if plan.passes == 1:
            partials = self.take_pass(Sum(0))
        else:
            partials = self.start_epilogue()
            with builder.loop(Sum(plan.passes)) as number:
                self.take_pass(number)
        builder.effect("barrier")
        row, at, exists = self.result()
        at |= self.statistics or self.finished(partials)
        for which, projection in enumerate(gemv.projections):
            bundle, within = builder.divide(row, plan.held)
            cell = bundle.times(len(gemv.projections)).plus(which).times(plan.held).plus(within)
            cells = [cell.plus(part * self.cells) for part in range(plan.parts)]
            total = functools.reduce(builder.add, builder.load(self.parts, FLOAT, cells))
            counts = Evaluator(builder, [self.at]).gates(projection.mask)[0]
            at[projection.reduction] = builder.where(counts, total, builder.constant(FLOAT, 0))
        evaluator, target = Evaluator(builder, [at]), self.kernel.target
        values = evaluator.values(self.kernel.value, target.dtype)
        indices, gates = evaluator.address(target, [exists])
        builder.store(builder.parameter(target.src[0]), indices, values, gates)
        return builder.program

    def result(self) -> tuple[Sum, dict[UOp, Number], Value]:
        """Returns the row within the block whose result this thread stores, the point of that
        result, and whether there is one."""
        builder, gemv = self.builder, self.gemv
        copy, row = builder.divide(self.own, self.plan.bundles * self.plan.held)
        flat = row.plus(self.first, self.plan.held)
        limits = builder.less(flat, Sum(self.rows)), builder.less(copy, Sum(points(gemv.copies)))
        at = self.at | self.point(gemv.rows, flat) | self.point(gemv.copies, copy)
        return row, at, builder.all(limits)

    def start_epilogue(self) -> list[Value]:
        """Prefetches what the epilogue reads, and returns the local memory of each statistic. If
        the inputs need those, it finishes them."""
        _, at, _ = self.result()
        evaluator = Evaluator(self.builder, [at])
        for uop in self.kernel.value.toposort(gate=lambda uop: uop.op is not Ops.REDUCE):
            if uop.op is Ops.INDEX and not uop.op_in_backward_slice_with_self(Ops.REDUCE):
                evaluator.numbers(uop)
        partials = list(map(self.statistic, self.gemv.statistics))
        if self.gemv.normalises_inputs:
            self.builder.effect("barrier")
            self.statistics = self.finished(partials)
        return partials

    def finished(self, partials: list[Value]) -> dict[UOp, Value]:
        """Combines the waves' parts of each statistic."""
        waves = list(map(Sum, range(self.plan.threads // WAVE)))
        parts = {each: self.builder.load(each, FLOAT, waves) for each in dict.fromkeys(partials)}
        return {
            each: functools.reduce(functools.partial(self.combine, each), parts[memory])
            for each, memory in zip(self.gemv.statistics, partials, strict=True)
        }

    def at_term(self, projection: Projection, k: Sum) -> dict[UOp, Number]:
        """Returns the point at which the inputs have their kth term."""
        holes = {hole: self.statistics[each] for each, hole in projection.statistics.items()}
        return self.at | self.point(projection.k, k) | holes

    def combine(self, reduction: UOp, first: Value, second: Value) -> Value:
        return self.builder.pure(reduction.arg[0].name.lower(), FLOAT, first, second)

    def spread(self, count: int) -> list[tuple[Sum, Value]]:
        """Returns this thread's share of `count` positions, in vectors, and whether each exists."""
        width = min(4, 1 << trailing_zeros(count))
        found = []
        for start in range(0, count // width, self.plan.threads):
            vector = self.own.plus(start)
            exists = self.builder.less(vector, Sum(count // width))
            first = self.at_most(vector, count // width - 1).times(width)
            found += [(first.plus(lane), exists) for lane in range(width)]
        return found

    def statistic(self, reduction: UOp) -> Value:
        """Leaves each wave's part of a reduction in local memory, which it returns."""
        builder = self.builder
        axes = reduction.src[1:][::-1]
        positions, exist = zip(*self.spread(points(axes)), strict=True)
        evaluator = Evaluator(builder, [self.at | self.point(axes, at) for at in positions])
        nothing = builder.constant(FLOAT, identity_element(reduction.arg[0], FLOAT))
        terms = evaluator.values(reduction.src[0], FLOAT)
        kept = (builder.where(*pair, nothing) for pair in zip(exist, terms, strict=True))
        combine = functools.partial(self.combine, reduction)
        own = functools.reduce(combine, kept)
        if own in self.partials:  # fused GEMVs may each bring the same one
            return self.partials[own]
        total = builder.shuffle_reduce(own, combine, 1, WAVE)
        memory = self.partials[own] = builder.pinned("local", FLOAT, self.plan.threads // WAVE)
        wave, lane = builder.divide(self.own, WAVE)
        builder.store(memory, [wave], [total], [builder.less(lane, Sum(1))])
        return memory

    def take_pass(self, number: Sum) -> list[Value]:
        """Multiplies this thread's piece of each row. If this is the only pass, it also starts the
        epilogue, and returns the local memory of each statistic."""
        builder, plan, projections = self.builder, self.plan, self.gemv.projections
        piece = self.lane.plus(number, plan.lanes)
        exists = builder.less(piece, Sum(plan.pieces))
        piece = self.at_most(piece, plan.pieces - 1)
        depths = [
            [self.depth(projection, piece, Sum(number)) for number in range(plan.piece)]
            for projection in projections
        ]
        ahead = Prefetcher(self.reader)
        weights = self.weights(depths, Sum(0), ahead.first if plan.rounds > 1 else None)
        partials = self.start_epilogue() if plan.passes == 1 else []
        multipliers = [DotProducts(builder, inputs) for inputs in self.inputs(depths)]

        def sums(weights: list[Dequantiser]) -> list[Value]:
            found: list[Value] = []
            for projection, dequantiser, own in zip(projections, weights, multipliers, strict=True):
                terms = dequantiser.terms(projection.weights, projection.k[0])
                rows = (terms[at : at + plan.piece] for at in range(0, len(terms), plan.piece))
                found += map(own.of, rows)
            return found

        def finish(totals: list[Value], round_: Sum) -> None:
            if any(has_codes(projection.weights) for projection in projections):
                totals = self.unless_overflowed(totals, piece, round_)
            zero = builder.constant(FLOAT, 0)
            self.keep([builder.where(exists, each, zero) for each in totals], round_, number)

        if plan.rounds == 1:
            finish(sums(weights), Sum(0))
            return partials
        with builder.loop(Sum(plan.rounds)) as round_:
            totals = sums(self.weights(depths, round_, ahead.taking()))
            self.weights(depths, round_.plus(1), ahead.renewing())
            finish(totals, round_)
        return partials

    def unless_overflowed(self, totals: list[Value], piece: Sum, round_: Sum) -> list[Value]:
        """Returns a thread's sums for a round. If one is not finite, they are computed again as the
        script wrote them, a term at a time."""
        builder, plan = self.builder, self.plan
        kept = Registers(builder, FLOAT, len(totals))
        kept.write(totals)
        is_finite = builder.is_finite(functools.reduce(builder.add, totals))
        with builder.only_if(builder.op("xor")(is_finite, builder.true)) as zero:
            kept.fill(0)
            with builder.loop(Sum(plan.piece)) as number:
                factors: list[tuple[Value, Value]] = []
                for projection in self.gemv.projections:
                    k = self.as_one_term(self.depth(projection, piece, number), self.gemv.depth - 1)
                    at = self.chosen(self.at_term(projection, k), projection.choices)
                    evaluator = Evaluator(builder, [at | row for row in self.rows_of(round_, zero)])
                    sides = projection.weights, projection.inputs
                    factors += zip(*(evaluator.values(each, FLOAT) for each in sides), strict=True)
                pairs = zip(factors, kept.read(), strict=True)
                kept.write([builder.op("fma")(*pair, total) for pair, total in pairs])
        return kept.read()

    def depth(self, projection: Projection, piece: Sum, number: Sum) -> Sum:
        """Returns the k of a piece's weight. Its `number` fills the register bits of k, and the
        piece's number the others: if the former are 0 and 2, piece 1 has k = 2, 3, 6 and 7."""
        k = Sum(0)
        place = 1  # the value of the lowest bit of k that is still free
        for bit in register_bits(projection, self.plan):
            piece, low = self.builder.divide(piece, (1 << bit) // place)
            number, own = self.builder.divide(number, 2)
            k = k.plus(low, place).plus(own, 1 << bit)
            place = 2 << bit
        return k.plus(piece, place)

    def rows_of(self, round_: Sum, zero: Sum = ZERO) -> list[dict[UOp, Number]]:
        """Returns a thread's rows in a round. Past the block's last row it takes that row again.
        They depend on `zero`, which keeps their loads within its branch."""
        plan, last = self.plan, self.last_bundle
        bundle = self.at_most(self.group.plus(round_, plan.groups), plan.bundles - 1)
        bundle = self.at_most(self.first.plus(bundle), last).plus(zero)
        first = self.as_one_term(bundle, last).times(plan.held)
        flats = (self.at_most(first.plus(row), self.rows - 1) for row in range(plan.held))
        return [self.point(self.gemv.rows, flat) for flat in flats]

    def weights(
        self, depths: list[list[Sum]], round_: Sum, fetch: Fetch | None
    ) -> list[Dequantiser]:
        """Starts to read each projection's weights for a round."""
        rows = self.rows_of(round_)
        dequantisers = []
        for projection, own in zip(self.gemv.projections, depths, strict=True):
            chosen = self.chosen(self.at, projection.choices)
            columns = [chosen | self.point(projection.k, k) for k in own]
            at = [row | column for row in rows for column in columns]
            dequantisers.append(Dequantiser(Reader(self.builder, fetch), at, projection.weights))
        return dequantisers

    def inputs(self, depths: list[list[Sum]]) -> list[list[Value]]:
        """Returns this thread's inputs for each projection. Where several groups want the same
        ones, the block runs the prologue once, into local memory."""
        builder, plan, projections = self.builder, self.plan, self.gemv.projections

        def evaluated(projection: Projection, ks: Sequence[Sum]) -> list[Value]:
            at = [self.at_term(projection, k) for k in ks]
            inputs = projection.inputs
            wanted = guarded(inputs) if has_codes(projection.weights) else inputs
            return Dequantiser(self.reader, at, inputs).values(wanted, FLOAT)

        pairs = list(zip(projections, depths, strict=True))
        depth = self.gemv.depth
        if plan.groups == 1 or plan.piece < PIECE:
            return [evaluated(*pair) for pair in pairs]
        ks, exist = zip(*self.spread(depth), strict=True)
        wanted = [tuple(evaluated(projection, ks)) for projection in projections]
        length = self.padded(Sum(depth)).constant
        floats = len(set(wanted)) * length + plan.parts * self.cells
        if floats * FLOAT.itemsize > LOCAL_BYTES - 1024:
            return [evaluated(*pair) for pair in pairs]
        staged = {each: builder.pinned("local", FLOAT, length) for each in dict.fromkeys(wanted)}
        for values, memory in staged.items():
            builder.store(memory, list(map(self.padded, ks)), values, exist)
        builder.effect("barrier")
        return [
            builder.load(staged[values], FLOAT, list(map(self.padded, own)))
            for values, own in zip(wanted, depths, strict=True)
        ]

    def padded(self, k: Sum) -> Sum:
        """Returns where k lies in local memory. Gaps put neighbouring pieces in different banks."""
        piece, _ = self.builder.divide(k, PIECE)
        return k.plus(piece, GAP)

    def keep(self, sums: list[Value], round_: Sum, pass_: Sum) -> None:
        """Adds up a wave's parts of the sums, and stores them in local memory. While a thread has
        an even number of sums, each shuffle leaves it half of them, and its partner the rest."""
        builder, plan = self.builder, self.plan
        count = len(sums)
        wave, lane = builder.divide(self.lane, WAVE)
        first = Sum(0)  # of the sums that this thread still has
        stores = builder.true
        for bit in range(log2(min(plan.lanes, WAVE))):
            lane, side = builder.divide(lane, 2)
            is_low = builder.less(side, Sum(1))
            if len(sums) % 2:
                kept = given = sums
                stores = builder.all((stores, is_low))
            else:
                half = len(sums) // 2
                pairs = list(zip(sums[:half], sums[half:], strict=True))
                kept = [builder.where(is_low, low, high) for low, high in pairs]
                given = [builder.where(is_low, high, low) for low, high in pairs]
                first = first.plus(side, half)
            taken = (builder.pinned("shuffle", FLOAT, each, 1 << bit) for each in given)
            sums = list(map(builder.add, kept, taken))
        part = wave.plus(pass_, plan.parts // plan.passes)
        first = first.plus(self.group.plus(round_, plan.groups), count).plus(part, self.cells)
        cells = [first.plus(at) for at in range(len(sums))]
        builder.store(self.parts, cells, sums, [stores] * len(sums))


def is_simple(statistic: UOp) -> bool:
    small = points(statistic.src[1:]) <= PIECE * THREADS
    return small and statistic.dtype is FLOAT and statistic.arg[0] in (Ops.ADD, Ops.MUL)


def is_large(gemv: Gemv, chip: Chip) -> bool:
    """Says whether a GEMV is one input times many long rows. Others gain only if quantised."""
    along = all(any(spacing(each.main, axis) == 1 for axis in each.k) for each in gemv.projections)
    alone = points(gemv.tokens) * points(gemv.batch) == 1
    long = chip.pays(gemv.depth, 1 << 10)
    return along and alone and long and chip.pays(gemv.depth * points(gemv.rows), 1 << 20)


def takes(kernel: Kernel | None, chip: Chip) -> Gemv | None:
    """Returns the kernel's GEMV if this schedule suits it."""
    gemv = gemv_of(kernel) if kernel else None
    if gemv is None:
        return None
    gains = all(projection.is_quantised for projection in gemv.projections) or is_large(gemv, chip)
    fits = gemv.depth % 8 == 0 and points(gemv.copies) <= 4
    return gemv if gains and fits and all(map(is_simple, gemv.statistics)) else None


def candidates(kernel: Kernel, chip: Chip) -> Iterator[Candidate]:
    gemv = takes(kernel, chip)
    if gemv is None:
        return
    plan = plan_of(gemv, chip.workgroups)
    if plan.bundles * plan.held * points(gemv.copies) > plan.threads:
        raise UnsupportedError("its rows are too short")
    members = points(gemv.tokens) * points(gemv.batch)
    blocks = ceildiv(points(gemv.rows), plan.bundles * plan.held) * members
    weights = gemv.weights / blocks
    fetched = weights * gemv.projections[0].bytes_per_weight
    streaming = Phase(instructions=weights * INSTRUCTIONS, fetched_bytes=fetched)
    phases = Phase(trips=0.7), streaming  # the first weights arrive during the prologue
    name = f"gemv_{plan.bundles}x{plan.held}"
    yield Candidate(name, Work(chip, blocks, phases), lambda: Writer(kernel, gemv, plan).write())
