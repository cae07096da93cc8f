"""Products of one row, or a few, with weights that are read once: a language model's token.

Each thread keeps one piece of the input in registers, and passes over the like piece of many rows.
It loads several rows' words at once, and the first of them before it needs the input. Threads add
up their parts by shuffles, and then through local memory.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tinygrad.uop.ops import Ops, UOp, identity_element

from uopd.backend.analysis.axes import points, spacing
from uopd.backend.analysis.chip import LOCAL_BYTES, THREADS, WAVE, Chip
from uopd.backend.analysis.gemv import Gemv, Projection, gemv_of, twos
from uopd.backend.analysis.kernel import Kernel, UnsupportedError
from uopd.backend.analysis.numbers import FLOAT
from uopd.backend.ir.codes import Dots
from uopd.backend.ir.dequantise import Dequantiser
from uopd.backend.ir.expression import Evaluator, Number
from uopd.backend.ir.fields import Ahead, Fetch, Reader
from uopd.backend.ir.grid import Grid
from uopd.backend.ir.layout import log2
from uopd.backend.ir.values import Program, Sum, Value
from uopd.backend.schedules import cost
from uopd.backend.schedules.cost import Candidate

PIECE = 32  # weights of a row that a thread takes
IN_FLIGHT = 80  # bytes of weights that it loads at once
FEW_ROUNDS = 16  # with no more, it loads half of that: the code is shorter, and starts sooner
INSTRUCTIONS = 9  # that each weight takes as long as


@dataclass(frozen=True)
class Plan:
    piece: int
    pieces: int  # of a row
    lanes: int  # threads that share a row
    held: int  # rows that a thread takes at once: a bundle
    bundles: int  # of a block

    @property
    def groups(self) -> int:
        """How many bundles a block takes at once."""
        return THREADS // self.lanes

    @property
    def threads(self) -> int:
        return self.groups * self.lanes

    @property
    def rounds(self) -> int:
        return -(-self.bundles // self.groups)

    @property
    def passes(self) -> int:
        """Over its rows, if it has too few threads for all their pieces."""
        return -(-self.pieces // self.lanes)

    @property
    def parts(self) -> int:
        """Of each sum, after shuffles."""
        return self.passes * -(-self.lanes // WAVE)


def is_plain(projection: Projection) -> bool:
    """Such weights share no scales. So a thread takes fewer of a row and more rows, and each of its
    vectors lies beside its neighbour's."""
    return projection.bytes_a_weight >= 2


def plan_of(gemv: Gemv, workgroups: int) -> Plan:
    rows, depth, copies = points(gemv.rows), gemv.depth, points(gemv.copies)
    weight_bytes = sum(projection.bytes_a_weight for projection in gemv.projections)
    plain = all(map(is_plain, gemv.projections))
    piece, in_flight = min(PIECE >> plain, 1 << twos(depth)), IN_FLIGHT << plain
    pieces = depth // piece
    at_once = -(-pieces // -(-pieces // THREADS))
    lanes = -(-at_once // WAVE) * WAVE if at_once > WAVE else 1 << log2(at_once)
    groups, members = THREADS // lanes, points(gemv.batch) * points(gemv.tokens)
    own = -(-rows // max(workgroups // members, 1))
    few = own * piece * weight_bytes <= FEW_ROUNDS * groups * in_flight
    most = max(int(in_flight / (1 + few) / (piece * weight_bytes)), 1)
    held = min(1 << most.bit_length() - 1, 1 << log2(-(-own // groups)))
    room = max(groups * lanes // copies // held // groups, 1) * groups  # a result for each thread
    bundles = -(-own // held)
    return Plan(piece, pieces, lanes, held, -(-bundles // -(-bundles // room)))


def register_bits(projection: Projection, plan: Plan) -> list[int]:
    """The bits of k in which a thread's weights differ. It takes whole bytes, and whole vectors."""
    available = range(twos(plan.piece * plan.pieces))
    rest = (2, *available[::-1]) if is_plain(projection) else available
    wanted = [0, 1, *projection.selecting_bits, *rest]
    ordered = [bit for bit in dict.fromkeys(wanted) if bit in available]
    return sorted(ordered[: log2(plan.piece)])


class Writer(Grid):
    def __init__(self, kernel: Kernel, gemv: Gemv, plan: Plan) -> None:
        super().__init__()
        builder, self.kernel, self.gemv, self.plan = self.builder, kernel, gemv, plan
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
        self.statistics: dict[Value, Value] = {}

    def write(self) -> Program:
        builder, plan, gemv = self.builder, self.plan, self.gemv
        if plan.passes == 1:
            self.shared = self.take_pass(Sum(0))
        else:
            self.shared = self.start_results()
            with builder.loop(Sum(plan.passes)) as number:
                self.take_pass(number)
        builder.effect("barrier")
        row, at, exists = self.result()
        for each, memory in zip(gemv.statistics, self.shared, strict=True):
            parts = builder.load(memory, FLOAT, list(map(Sum, range(plan.threads // WAVE))))
            at[each] = functools.reduce(functools.partial(self.combine, each), parts)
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
        """The block's row whose result this thread stores, its point, and whether there is one."""
        builder, gemv, count = self.builder, self.gemv, self.plan.bundles * self.plan.held
        copy, row = builder.divide(self.own, count)
        flat = row.plus(self.first, self.plan.held)
        limits = builder.less(flat, Sum(self.rows)), builder.less(copy, Sum(points(gemv.copies)))
        at = self.at | self.point(gemv.rows, flat) | self.point(gemv.copies, copy)
        return row, at, builder.all(limits)

    def start_results(self) -> list[Value]:
        """Starts the reads that follow the sums, and leaves each wave's part of each statistic."""
        evaluator = Evaluator(self.builder, [self.result()[1]])
        for uop in self.kernel.value.toposort(gate=lambda uop: uop.op is not Ops.REDUCE):
            if uop.op is Ops.INDEX and not uop.op_in_backward_slice_with_self(Ops.REDUCE):
                evaluator.numbers(uop)
        return list(map(self.statistic, self.gemv.statistics))

    def combine(self, reduction: UOp, first: Value, second: Value) -> Value:
        return self.builder.pure(reduction.arg[0].name.lower(), FLOAT, first, second)

    def spread(self, count: int) -> list[tuple[Sum, Value]]:
        """This thread's share of `count` positions, in vectors, and whether each exists."""
        width, found = min(4, 1 << twos(count)), []
        for start in range(0, count // width, self.plan.threads):
            vector = self.own.plus(start)
            exists = self.builder.less(vector, Sum(count // width))
            first = self.at_most(vector, count // width - 1).times(width)
            found += [(first.plus(lane), exists) for lane in range(width)]
        return found

    def statistic(self, reduction: UOp) -> Value:
        builder, axes = self.builder, reduction.src[:0:-1]
        positions, exist = zip(*self.spread(points(axes)), strict=True)
        evaluator = Evaluator(builder, [self.at | self.point(axes, at) for at in positions])
        nothing = builder.constant(FLOAT, identity_element(reduction.arg[0], FLOAT))
        terms = evaluator.values(reduction.src[0], FLOAT)
        kept = (builder.where(*pair, nothing) for pair in zip(exist, terms, strict=True))
        total = functools.reduce(functools.partial(self.combine, reduction), kept)
        if (own := total) in self.statistics:  # fused products may each bring the same one
            return self.statistics[own]
        total = builder.across(total, functools.partial(self.combine, reduction), 1, WAVE)
        memory = self.statistics[own] = builder.pinned("local", FLOAT, self.plan.threads // WAVE)
        wave, lane = builder.divide(self.own, WAVE)
        builder.store(memory, [wave], [total], [builder.less(lane, Sum(1))])
        return memory

    def take_pass(self, number: Sum) -> list[Value]:
        builder, plan, projections = self.builder, self.plan, self.gemv.projections
        piece = self.lane.plus(number, plan.lanes)
        exists, piece = builder.less(piece, Sum(plan.pieces)), self.at_most(piece, plan.pieces - 1)
        depths = [self.depths(projection, piece) for projection in projections]
        ahead = Ahead(self.reader)
        weights = self.weights(depths, Sum(0), ahead.first if plan.rounds > 1 else None)
        shared = self.start_results() if plan.passes == 1 else []
        dots = [Dots(builder, inputs) for inputs in self.inputs(depths)]

        def sums(weights: list[Dequantiser]) -> list[Value]:
            found: list[Value] = []
            for projection, dequantiser, own in zip(projections, weights, dots, strict=True):
                terms = dequantiser.terms(projection.weights, projection.k[0])
                rows = (terms[at : at + plan.piece] for at in range(0, len(terms), plan.piece))
                found += map(own.of, rows)
            return [builder.where(exists, each, builder.constant(FLOAT, 0)) for each in found]

        if plan.rounds == 1:
            self.keep(sums(weights), Sum(0), number)
            return shared
        with builder.loop(Sum(plan.rounds)) as round_:
            totals = sums(self.weights(depths, round_, ahead.taking()))
            self.weights(depths, round_.plus(1), ahead.renewing())
            self.keep(totals, round_, number)
        return shared

    def depths(self, projection: Projection, piece: Sum) -> list[Sum]:
        """The values of k in a piece."""
        start, offsets, weight = Sum(0), [0], 1
        for bit in register_bits(projection, self.plan):
            piece, low = self.builder.divide(piece, (1 << bit) // weight)
            start, weight = start.plus(low, weight), 2 << bit
            offsets += [offset + (1 << bit) for offset in offsets]
        return [start.plus(piece, weight).plus(offset) for offset in offsets]

    def weights(
        self, depths: list[list[Sum]], round_: Sum, fetch: Fetch | None
    ) -> list[Dequantiser]:
        """Of each product, for a round's rows. Past the end of the block's they are its last."""
        plan, last, dequantisers = self.plan, self.last_bundle, []
        bundle = self.at_most(self.group.plus(round_, plan.groups), plan.bundles - 1)
        first = self.named(self.at_most(self.first.plus(bundle), last), last).times(plan.held)
        flats = (self.at_most(first.plus(i), self.rows - 1) for i in range(plan.held))
        rows = [self.point(self.gemv.rows, flat) for flat in flats]
        for projection, own in zip(self.gemv.projections, depths, strict=True):
            ks = [
                self.chosen(self.at, projection.choices) | self.point(projection.k, k) for k in own
            ]
            at = [row | k for row in rows for k in ks]
            dequantisers.append(Dequantiser(Reader(self.builder, fetch), at, projection.weights))
        return dequantisers

    def inputs(self, depths: list[list[Sum]]) -> list[list[Value]]:
        """For each product. Where groups want the same, the block works them out once."""
        builder, plan, projections = self.builder, self.plan, self.gemv.projections

        def evaluated(projection: Projection, ks: Sequence[Sum]) -> list[Value]:
            at = [self.at | self.point(projection.k, k) for k in ks]
            return Dequantiser(self.reader, at, projection.inputs).values(projection.inputs, FLOAT)

        pairs = list(zip(projections, depths, strict=True))
        depth = self.gemv.depth
        if plan.groups == 1 or plan.piece < PIECE:
            return [evaluated(*pair) for pair in pairs]
        ks = [k for k, _ in self.spread(depth)]
        wanted = [tuple(evaluated(projection, ks)) for projection in projections]
        if (
            len(set(wanted)) * self.padded(Sum(depth)).constant + plan.parts * self.cells
        ) * 4 > LOCAL_BYTES - 1024:
            return [evaluated(*pair) for pair in pairs]
        staged = {
            each: builder.pinned("local", FLOAT, self.padded(Sum(depth)).constant)
            for each in dict.fromkeys(wanted)
        }
        for values, memory in staged.items():
            builder.store(
                memory, list(map(self.padded, ks)), values, [e for _, e in self.spread(depth)]
            )
        builder.effect("barrier")
        return [
            builder.load(staged[values], FLOAT, list(map(self.padded, own)))
            for values, own in zip(wanted, depths, strict=True)
        ]

    def padded(self, k: Sum) -> Sum:
        """A vector's gap after each row of banks sends neighbouring pieces to different banks."""
        return k.plus(self.builder.divide(k, PIECE)[0], 4)

    def keep(self, sums: list[Value], round_: Sum, pass_: Sum) -> None:
        """Adds up a wave's parts. While a thread has several sums, it gives away half at a step."""
        builder, plan, count = self.builder, self.plan, len(sums)
        wave, lane = builder.divide(self.lane, WAVE)
        first, stores = Sum(0), builder.true
        for bit in range(log2(min(plan.lanes, WAVE))):
            lane, side = builder.divide(lane, 2)
            low, half = builder.less(side, Sum(1)), len(sums) // 2
            if len(sums) % 2:
                kept, given, stores = sums, sums, builder.all((stores, low))
            else:
                pairs = list(zip(sums[:half], sums[half:], strict=True))
                kept = [builder.where(low, a, b) for a, b in pairs]
                given, first = [builder.where(low, b, a) for a, b in pairs], first.plus(side, half)
            taken = (builder.pinned("shuffle", FLOAT, each, 1 << bit) for each in given)
            sums = list(map(builder.add, kept, taken))
        part = wave.plus(pass_, plan.parts // plan.passes)
        first = first.plus(self.group.plus(round_, plan.groups), count).plus(part, self.cells)
        cells = [first.plus(i) for i in range(len(sums))]
        builder.store(self.parts, cells, sums, [stores] * len(sums))


def is_simple(statistic: UOp) -> bool:
    small = points(statistic.src[1:]) <= PIECE * THREADS
    return small and statistic.dtype is FLOAT and statistic.arg[0] in (Ops.ADD, Ops.MUL)


def is_large(gemv: Gemv, chip: Chip) -> bool:
    """Whether it is one input times many long rows. Other products gain only if packed."""
    along = all(1 in (spacing(p.main, axis) for axis in p.k) for p in gemv.projections)
    alone = points(gemv.tokens) * points(gemv.batch) == 1
    long = chip.pays(gemv.depth, 1 << 10)
    return along and alone and long and chip.pays(gemv.depth * points(gemv.rows), 1 << 20)


def takes(kernel: Kernel | None, chip: Chip) -> Gemv | None:
    if (gemv := gemv_of(kernel) if kernel else None) is None:
        return None
    gains = all(projection.is_quantised for projection in gemv.projections) or is_large(gemv, chip)
    fits = gemv.depth % 8 == 0 and points(gemv.copies) <= 4
    return gemv if gains and fits and all(map(is_simple, gemv.statistics)) else None


def candidates(kernel: Kernel, chip: Chip) -> Iterator[Candidate]:
    if (gemv := takes(kernel, chip)) is None:
        return
    plan = plan_of(gemv, chip.workgroups)
    if plan.bundles * plan.held * points(gemv.copies) > plan.threads:
        raise UnsupportedError("its rows are too short")
    working = gemv.weights * INSTRUCTIONS / chip.vector_multiply_adds / chip.workgroups
    lines = points(gemv.tokens) * points(gemv.batch)
    blocks = -(-points(gemv.rows) // (plan.bundles * plan.held)) * lines
    fetching = gemv.weights * gemv.projections[0].bytes_a_weight / cost.FETCHED_BYTES
    cycles = -(-blocks // chip.workgroups) * cost.TRIP_CYCLES + max(
        working, fetching / chip.workgroups
    )
    name = f"gemv_{plan.bundles}x{plan.held}"
    yield Candidate(name, cycles, lambda: Writer(kernel, gemv, plan).write())
