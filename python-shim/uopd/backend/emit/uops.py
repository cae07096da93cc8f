"""Turns tinygrad's linearized UOps into a program.

A backward pass chooses a line for each uop whose value is used, and a forward pass builds them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tinygrad.dtype import AddrSpace, DType, dtypes, strong_dtype
from tinygrad.uop.ops import Ops, UOp

from uopd.backend.ir.arithmetic import computed
from uopd.backend.ir.builder import Builder
from uopd.backend.ir.values import ARITHMETIC, Program, Value
from uopd.library import UopdError

# tinygrad tags a WMMA with a device's name, so its layout is told by its shape:
# ((n, m, k), threads, lanes of A, whether A is float32).
LAYOUTS = {
    ((8, 16, 16), 32, 8, False): "nv_k16",
    ((8, 16, 8), 32, 4, False): "nv_k8",
    ((8, 16, 8), 32, 4, True): "nv_tf32",
    ((8, 16, 32), 32, 16, False): "nv_k32",
    ((16, 16, 16), 32, 16, False): "rdna3",
    ((16, 16, 16), 32, 8, False): "rdna4",
    ((16, 16, 16), 64, 4, False): "cdna_k16",
    ((16, 16, 32), 64, 8, False): "cdna_k32",
}

CORE = "core_id"  # the variable that numbers the threads of tinygrad's CPU kernels
ZERO = UOp.cconst(0, dtypes.int32)

# These are written even if no other uop uses their value.
EFFECTS = {Ops.STORE, Ops.BARRIER, Ops.RANGE, Ops.END, Ops.IF, Ops.ENDIF, Ops.SPECIAL, Ops.CALL}
EFFECTS |= {Ops.CUSTOM, Ops.CUSTOMI, Ops.INS}


class Line:
    """A line is the instruction for `uop`. With no `op`, the uop is an alias of its source."""

    __slots__ = ("immediates", "lanes", "op", "sources", "uop")

    def __init__(
        self, uop: UOp, op: str, sources: Sequence[UOp] = (), *immediates: object, lanes: int = 1
    ) -> None:
        self.uop = uop
        self.op = op
        self.sources = sources
        self.immediates = immediates
        self.lanes = lanes


def program_of(uops: Sequence[UOp], on_cpu: bool) -> Program:
    """Builds the program for a list of linearized UOps.

    tinygrad may define a value inside a loop that it does not depend on, and use it afterwards, so
    arithmetic is hoisted. The rest stays where tinygrad put it.
    """
    builder = Builder(on_cpu)
    values: dict[UOp, Value] = {}

    def value_of(uop: UOp) -> Value:
        if uop not in values:
            number = constant(uop)
            assert number is not None, f"{uop.op} is used before it is defined"
            values[uop] = builder.constant(strong_dtype(uop.dtype), number)
        return values[uop]

    for line in Chooser(uops).lines():
        uop, op = line.uop, line.op
        dtype = strong_dtype(uop.dtype)
        sources = [values.get(source) or value_of(source) for source in line.sources]
        operands = (*sources, *line.immediates)
        if not op:
            values[uop] = sources[0]
        elif op == "parameter":
            values[uop] = builder.parameter(uop)
        elif op in ("store", "barrier"):
            builder.effect(op, *operands)
        elif op in ("range", "loop"):
            values[uop] = builder.open_loop(op, dtype, *operands)
        elif op == "end":
            builder.close_loop(*operands)
        elif op in ("load", "shuffle", "wmma"):
            values[uop] = builder.pinned(op, dtype, *operands, lanes=line.lanes)
        elif uop.op in ARITHMETIC:
            values[uop] = computed(builder, op, dtype, *sources)
        else:
            values[uop] = builder.hoisted(op, dtype, *operands, lanes=line.lanes)
    return builder.program


def constant(uop: UOp) -> int | float | None:
    """Returns the value of a literal, which tinygrad spells as a CAST of a CONST, or else None."""
    inner = uop.src[0] if uop.op is Ops.CAST else uop
    return inner.arg if inner.op is Ops.CONST else None


def split_offset(index: UOp) -> tuple[UOp, int]:
    """Splits an index into a part that varies and a constant. Narrow and unsigned sums stay whole,
    since they may be meant to wrap."""
    offset = 0
    while index.op is Ops.ADD and index.dtype in (dtypes.int32, dtypes.int64):
        term = constant(index.src[1])
        if term is None:
            break
        offset += int(term)
        index = index.src[0]
    rest = constant(index)
    if rest is not None:
        return ZERO, offset + int(rest)
    return index, offset


class Chooser:
    """Chooses a line for each uop. It goes backwards, so it meets a uop after all of its users."""

    def __init__(self, uops: Sequence[UOp]) -> None:
        parameters = (uop for uop in uops if uop.op is Ops.PARAM)
        self.parameters = sorted(parameters, key=lambda uop: uop.arg.slot)
        self.pending = [uop for uop in uops if uop.op is not Ops.PARAM]
        self.user: dict[UOp, Line | None] = {}  # None for a uop with several uses
        self.gate: tuple[UOp, ...] = ()  # of the IF that we are in
        self.tentative: set[UOp] = set()  # what goes into the index of a gated access
        self.summing: set[Line | None] = set()  # stores to accumulators, and the adds before those

    def lines(self) -> list[Line]:
        lines = []
        while self.pending:
            uop = self.pending.pop()
            is_needed = uop in self.user or uop.op in EFFECTS
            if not is_needed or constant(uop) is not None:
                continue
            rule = RULES.get(uop.op, Chooser.refuse)
            line = rule(self, uop)
            if line is not None:
                lines.append(line)
                self.use(line, line.sources)
                if uop in self.tentative and uop.op not in (Ops.RANGE, Ops.AFTER):
                    self.tentative.update(line.sources)
        return [self.parameter(uop) for uop in self.parameters] + lines[::-1]

    def use(self, line: Line, sources: Sequence[UOp]) -> None:
        user = self.user
        for source in sources:
            user[source] = None if source in user else line

    def refuse(self, uop: UOp) -> Line:
        if uop.op in (Ops.CUSTOM, Ops.CUSTOMI, Ops.CALL, Ops.INS):
            raise UopdError(
                f"{uop.op} is source text, machine code or a call, and the daemon takes only "
                "UOps that it can verify; write the kernel in plain UOps"
            )
        raise UopdError(f"there is no op for {uop.op} on {uop.dtype}")

    def parameter(self, uop: UOp) -> Line:
        if uop.arg.name == CORE:
            return Line(uop, "block", (UOp.cconst(uop.vmax + 1, uop.dtype),), 0)
        return Line(uop, "parameter")

    def memory(self, uop: UOp) -> Line:
        op = "local" if uop.arg.addrspace is AddrSpace.LOCAL else "private"
        return Line(uop, op, (), uop.max_numel())

    def special(self, uop: UOp) -> Line:
        axis = uop.arg[-1]
        if not uop.arg.startswith("l"):
            return Line(uop, "block", uop.src, axis)
        extent = constant(uop.src[0])
        if extent is None:
            raise UopdError(f"the number of threads along {uop.arg} is not a constant")
        return Line(uop, "thread", (), axis, extent)

    def loop(self, uop: UOp) -> Line:
        return Line(uop, "loop") if uop.dtype is dtypes.void else Line(uop, "range", uop.src[:1])

    def end(self, uop: UOp) -> Line:
        return Line(uop, "end", uop.src[1:])

    def barrier(self, uop: UOp) -> Line:
        return Line(uop, "barrier")

    def condition(self, uop: UOp) -> None:
        """Notes an IF's condition, which the one store inside it takes as a gate."""
        self.gate = uop.src[0].src[:1] if uop.op is Ops.ENDIF else ()

    def arithmetic(self, uop: UOp) -> Line:
        return Line(uop, ARITHMETIC[uop.op], uop.src)

    def add(self, uop: UOp) -> Line:
        line = self.arithmetic(uop)
        if self.user[uop] in self.summing:
            self.summing.add(line)
        return line

    def multiply(self, uop: UOp) -> Line | None:
        """Fuses a multiply into its add here, and nowhere later, so that every tier rounds alike.

        Only the terms of a sum are fused: any other value may be computed again in another kernel,
        and compared.
        """
        user = self.user[uop]
        is_term = user in self.summing and uop.dtype in (dtypes.float32, dtypes.float64)
        if user is None or user.op != "add" or not is_term:
            return Line(uop, "mul", uop.src)
        first, second = user.sources
        addend = second if first is uop else first
        user.op = "fma"
        user.sources = (*uop.src, addend)
        self.use(user, uop.src)
        return None

    def alias(self, uop: UOp) -> Line:
        return Line(uop, "", uop.src[:1])

    def stack(self, uop: UOp) -> Line:
        if len(uop.src) == 1:
            return self.alias(uop)
        return Line(uop, "stack", uop.src, lanes=len(uop.src))

    def lane(self, uop: UOp) -> Line:
        vector, lane = uop.src[0], constant(uop.src[1])
        if lane is None:
            raise UopdError("a vector's lane must be chosen by a constant")
        if vector.op is Ops.STACK:
            return Line(uop, "", (vector.src[int(lane)],))
        if vector.max_numel() == 1:
            return self.alias(uop)
        return Line(uop, "lane", (vector,), lane)

    def address(self, pointer: UOp, dtype: DType) -> tuple[UOp, UOp, int]:
        """Returns the memory, index and offset with which to access `dtype` values at `pointer`."""
        size = dtype.itemsize
        start = 0  # in bytes
        terms: list[tuple[UOp, int]] = []  # each index, and the bytes in one step of it
        while pointer.op not in (Ops.PARAM, Ops.BUFFER):
            if pointer.op in (Ops.INDEX, Ops.SHRINK):
                index, offset = split_offset(pointer.src[1])
                unit = pointer.src[0].dtype.itemsize
                if index is not ZERO:
                    terms.append((index, unit))
                start += offset * unit
            elif pointer.op not in (Ops.CAST, Ops.BITCAST, Ops.AFTER):
                raise UopdError(f"an access goes through {pointer.op}, not into a buffer")
            pointer = pointer.src[0]
        offset, spare = divmod(start, size)
        if spare and all(unit >= size for _, unit in terms):
            raise UopdError(f"an access to {dtype} at byte {start} is not aligned")
        if not terms:
            return pointer, ZERO, offset
        index, unit = terms[0]
        if len(terms) > 1 or unit != size:
            index = self.recount(terms, spare, size)
        return pointer, index, offset

    def new(self, op: Ops, *sources: UOp | int, arg: DType | None = None) -> UOp:
        """Makes a uop that is written just before the present one. Numbers become int64."""
        uops = (
            source if isinstance(source, UOp) else UOp.cconst(source, dtypes.int64)
            for source in sources
        )
        self.pending.append(UOp(op, src=tuple(uops), arg=arg))
        return self.pending[-1]

    def recount(self, terms: Sequence[tuple[UOp, int]], start: int, size: int) -> UOp:
        """Returns the index in elements of `size` bytes, for a pointer that was offset and then
        bitcast. One that is not aligned is made negative, so that the access fails its check."""
        new = self.new
        position: UOp | int = start
        for index, unit in terms:
            wide = new(Ops.CAST, index, arg=dtypes.int64)
            position = new(Ops.ADD, position, new(Ops.MUL, wide, unit))
        index = new(Ops.CDIV, position, size)
        if all(unit >= size for _, unit in terms):
            return index
        is_aligned = new(Ops.CMPEQ, new(Ops.CMOD, position, size), 0)
        return new(Ops.WHERE, is_aligned, index, -(2**62))

    def confine(self, load: UOp, memory: UOp, index: UOp, offset: int) -> tuple[UOp, int]:
        """Returns an index and an offset that keep `load` within its memory.

        tinygrad simplifies a gated access's index as if the gate were open, even the loads in it.
        While it is shut those may stray, as in a padded `table[rows]`, and no one uses what they
        read. The daemon would fail the batch, so they read the first element instead.
        """
        last = memory.max_numel() * memory.dtype.itemsize // load.dtype.itemsize - load.max_numel()
        if index.vmin + offset >= 0 and index.vmax + offset <= last:
            return index, offset
        new = self.new
        whole = new(Ops.ADD, new(Ops.CAST, index, arg=dtypes.int64), offset)
        inside = new(Ops.AND, new(Ops.CMPLT, -1, whole), new(Ops.CMPLT, whole, last + 1))
        return new(Ops.WHERE, inside, whole, 0), 0

    def load(self, uop: UOp) -> Line:
        memory, index, offset = self.address(uop.src[0], uop.dtype)
        if uop in self.tentative:
            index, offset = self.confine(uop, memory, index, offset)
        gate_and_otherwise = uop.src[1:][::-1]
        if gate_and_otherwise:
            self.tentative.add(index)
        sources = memory, index, *gate_and_otherwise
        return Line(uop, "load", sources, offset, lanes=uop.max_numel())

    def store(self, uop: UOp) -> Line:
        memory, index, offset = self.address(uop.src[0], uop.src[1].dtype)
        gate = (*uop.src[2:], *self.gate)
        if gate:
            self.tentative.add(index)
        line = Line(uop, "store", (memory, index, uop.src[1], *gate), offset)
        if memory.addrspace is AddrSpace.REG:
            self.summing.add(line)
        return line

    def wmma(self, uop: UOp) -> Line:
        dims, threads = uop.arg[0], uop.arg[3]
        left = uop.src[0]
        layout = LAYOUTS.get((dims, threads, left.max_numel(), left.dtype is dtypes.float32))
        if layout is None:
            raise UopdError(f"there is no layout for a {dims} WMMA on {threads} threads")
        return Line(uop, "wmma", uop.src, layout, lanes=uop.max_numel())

    def custom(self, uop: UOp) -> Line:
        match uop.arg:
            case ("within",):  # its other sources only told tinygrad where to put it
                return self.alias(uop)
            case ("shuffle", int(mask)):
                return Line(uop, "shuffle", uop.src[:1], mask)
        return self.refuse(uop)


RULES: dict[Ops, Callable[[Chooser, UOp], Line | None]] = {
    **dict.fromkeys(ARITHMETIC, Chooser.arithmetic),
    Ops.ADD: Chooser.add,
    Ops.MUL: Chooser.multiply,
    Ops.BUFFER: Chooser.memory,
    Ops.SPECIAL: Chooser.special,
    Ops.RANGE: Chooser.loop,
    Ops.END: Chooser.end,
    Ops.BARRIER: Chooser.barrier,
    Ops.IF: Chooser.condition,
    Ops.ENDIF: Chooser.condition,
    Ops.AFTER: Chooser.alias,
    Ops.NOOP: Chooser.alias,
    Ops.STACK: Chooser.stack,
    Ops.INDEX: Chooser.lane,
    Ops.LOAD: Chooser.load,
    Ops.STORE: Chooser.store,
    Ops.WMMA: Chooser.wmma,
    Ops.CUSTOM: Chooser.custom,
}
