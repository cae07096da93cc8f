"""Builds the elementwise parts of a tinygrad kernel, for several points of its axes at once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tinygrad.codegen.decomp.op import threefry2x32
from tinygrad.dtype import AddrSpace, DType, dtypes, least_upper_dtype
from tinygrad.uop.ops import GroupOp, Ops, UOp

from uopd.backend.analysis.axes import conjuncts, is_linear, linear_form
from uopd.backend.analysis.kernel import UnsupportedError
from uopd.backend.analysis.numbers import bounds
from uopd.backend.ir.arithmetic import computed
from uopd.backend.ir.builder import Builder
from uopd.backend.ir.values import ARITHMETIC, INT32, Sum, Value, concrete

Number = Value | Sum  # an int32 is a Sum
Point = Mapping[UOp, Number]  # the value of each axis, and of each finished reduction

ON_BOOLS = {Ops.ADD: "or", Ops.MAX: "or", Ops.MUL: "and"}
FLOORED = {Ops.FLOORDIV: "div", Ops.FLOORMOD: "mod"}


class Evaluator:
    """An evaluator builds UOps at some points. Its methods give an entry for each point."""

    def __init__(self, builder: Builder, points: Sequence[Point]) -> None:
        self.builder = builder
        self.count = len(points)
        self.known = {uop: [point[uop] for point in points] for uop in points[0]}

    def values(self, uop: UOp, dtype: DType) -> list[Value]:
        builder = self.builder
        if uop.op is Ops.CONST and not uop.is_invalid:
            return [builder.constant(dtype, uop.arg)] * self.count
        numbers = self.numbers(uop)
        values = [builder.integer(each) if isinstance(each, Sum) else each for each in numbers]
        return [builder.cast(value, dtype) for value in values]

    def sums(self, uop: UOp) -> list[Sum]:
        if uop.op is Ops.CONST and uop.dtype in dtypes.weaks:
            return [Sum(int(uop.arg))] * self.count
        is_int32 = concrete(uop.dtype) is dtypes.int32
        numbers = self.numbers(uop) if is_int32 else self.values(uop, dtypes.int32)
        sums = [each if isinstance(each, Sum) else Sum.of(each) for each in numbers]
        return [
            each if each.within(*INT32) else Sum.of(self.builder.integer(each)) for each in sums
        ]

    def gates(self, conditions: Sequence[UOp], *others: Sequence[Value]) -> list[Value]:
        columns = [self.values(condition, dtypes.bool) for condition in conditions] + [*others]
        return [self.builder.all(column[at] for column in columns) for at in range(self.count)]

    def address(self, access: UOp, *others: Sequence[Value]) -> tuple[list[Sum], list[Value]]:
        if len(access.src) != 2:
            raise UnsupportedError("it indexes something that is no plain buffer")
        buffer, index = access.src
        indices = self.wrapping(index.get_idx(), buffer)
        return indices, self.gates(conjuncts(index.get_valid()), *others)

    def wrapping(self, index: UOp, buffer: UOp) -> list[Sum]:
        """Evaluates an index, and lets it wrap round if the buffer is small enough. A gather's
        index may pass 32 bits, but only where its gate is closed."""
        may_wrap = is_linear(index) and index.overflows(dtypes.int32)
        if not may_wrap or buffer.max_numel() > INT32[1]:
            return self.sums(index)
        totals = [Sum()] * self.count
        for part, multiple in linear_form(index).items():
            pairs = zip(totals, self.sums(part), strict=True)
            totals = [total.plus(term, multiple) for total, term in pairs]
        return totals

    def numbers(self, uop: UOp) -> list[Number]:
        if uop not in self.known:
            if is_wide(uop) or uop.is_invalid or uop.dtype is dtypes.float64:
                raise UnsupportedError("it has float64, or an index that needs more than 32 bits")
            self.known[uop] = [*(self.linear(uop) or self.general(uop))]
        return self.known[uop]

    def linear(self, uop: UOp) -> Sequence[Number] | None:
        """Evaluates the ops that keep sums as sums, or simplify on them; returns None for
        others."""
        if len(uop.src) != 2 or uop.op not in GroupOp.ALU or common_dtype(uop) is not dtypes.int32:
            return None
        builder = self.builder
        pairs = list(zip(*map(self.sums, uop.src), strict=True))
        factor = uop.src[1].arg if uop.src[1].op is Ops.CONST else None
        if uop.op is Ops.ADD:
            return [left.plus(right) for left, right in pairs]
        if uop.op is Ops.CMPLT:
            return [builder.less(left, right) for left, right in pairs]
        if uop.op is Ops.MAX:
            return [builder.larger(left, right) for left, right in pairs]
        if uop.op is Ops.MUL and factor is not None:
            return [left.times(factor) for left, _ in pairs]
        if uop.op not in FLOORED or factor is None or not 0 < factor < 2**29:
            return None
        if not all(left.within(-(2**29), 2**30) for left, _ in pairs):
            return None
        divided = [builder.divide(left, factor) for left, _ in pairs]
        return [quotient if uop.op is Ops.FLOORDIV else rest for quotient, rest in divided]

    def general(self, uop: UOp) -> Sequence[Number]:
        dtype = concrete(uop.dtype)
        if uop.op is Ops.CONST:
            return self.values(uop, dtype)
        if uop.op is Ops.PARAM and uop.arg.addrspace is AddrSpace.ALU:
            return [self.builder.parameter(uop)] * self.count
        if uop.op is Ops.INDEX:
            return self.builder.load(self.builder.parameter(uop.src[0]), dtype, *self.address(uop))
        if uop.op is Ops.CAST and dtype is dtypes.int32:
            return self.sums(uop.src[0])
        if uop.op is Ops.CAST:
            return self.values(uop.src[0], dtype)
        if uop.op is Ops.AND and dtype is dtypes.bool:
            return self.gates(conjuncts(uop))
        if uop.op is Ops.WHERE:
            choices = (self.values(source, dtype) for source in uop.src[1:])
            return list(map(self.builder.where, self.values(uop.src[0], dtypes.bool), *choices))
        if uop.op is Ops.THREEFRY and not self.builder.on_cpu:
            return self.numbers(threefry2x32(*uop.src))
        quotient = as_quotient(uop) if self.builder.on_cpu else None
        if quotient is not None:
            return self.numbers(quotient)
        if uop.op not in {*ARITHMETIC, *FLOORED, Ops.MAX}:
            raise UnsupportedError(f"it has {uop.op.name}")
        columns = [self.values(source, common_dtype(uop)) for source in uop.src]
        return [self.arithmetic(uop, *operands) for operands in zip(*columns, strict=True)]

    def arithmetic(self, uop: UOp, *operands: Value) -> Value:
        builder = self.builder
        dtype = concrete(uop.dtype)
        if uop.op is Ops.CMPNE and {*operands} <= {builder.true, builder.false}:
            return builder.false if operands[0] is operands[1] else builder.true
        if dtype is dtypes.bool and uop.op in ON_BOOLS:
            return builder.pure(ON_BOOLS[uop.op], dtype, *operands)
        if uop.op is Ops.MAX:
            left, right = operands
            return builder.where(builder.pure("lt", dtypes.bool, left, right), right, left)
        if uop.op in FLOORED and all(bounds(source)[0] >= 0 for source in uop.src):
            return builder.pure(FLOORED[uop.op], dtype, *operands)
        if uop.op in FLOORED and bounds(uop.src[1])[0] > 0:
            quotient, rest = (builder.pure(op, dtype, *operands) for op in FLOORED.values())
            is_negative = builder.pure("lt", dtypes.bool, rest, builder.constant(dtype, 0))
            below = builder.cast(is_negative, dtype)
            if uop.op is Ops.FLOORDIV:
                return builder.op("sub")(quotient, below)
            return builder.add(rest, builder.op("mul")(below, operands[1]))
        resizes = uop.op is Ops.BITCAST and operands[0].dtype.itemsize != dtype.itemsize
        if uop.op in FLOORED or resizes:
            raise UnsupportedError("it divides by a negative number, or bitcasts to another size")
        return computed(builder, ARITHMETIC[uop.op], dtype, *operands)


def as_quotient(uop: UOp) -> UOp | None:
    """Returns a multiplication by a reciprocal as a division, or None for anything else. tinygrad
    does the same on a CPU, and it rounds only once."""
    if uop.op is not Ops.MUL:
        return None
    for dividend, factor in (uop.src, uop.src[::-1]):
        if factor.op is Ops.RECIPROCAL:
            return UOp(Ops.FDIV, uop.dtype, (dividend, factor.src[0]))
    return None


def is_wide(uop: UOp) -> bool:
    """Says whether a uop is an index that may need more than 32 bits, though its sources do not."""
    narrow = uop.op is Ops.WHERE or (uop.op is Ops.CAST and uop.src[0].dtype is dtypes.int32)
    if uop.dtype is not dtypes.weakint or narrow:
        return False
    least, most = bounds(uop.src[0]) if is_resized(uop) else (uop.vmin, uop.vmax)
    return least < INT32[0] or most > INT32[1]


def is_resized(uop: UOp) -> bool:
    return uop.op is Ops.CAST and dtypes.is_int(uop.src[0].dtype)


def common_dtype(uop: UOp) -> DType:
    """Returns the dtype that an op's sources are cast to. tinygrad gives constants no width."""
    if uop.op is Ops.BITCAST or uop.op in GroupOp.Comparison:
        return concrete(least_upper_dtype(*(source.dtype for source in uop.src)))
    return concrete(uop.dtype)
