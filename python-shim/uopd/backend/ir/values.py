"""Defines a program, which is a list of instructions that each name earlier ones."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from tinygrad.dtype import DType, dtypes, strong_dtype
from tinygrad.uop.ops import Ops, UOp

INT32 = (-(2**31), 2**31 - 1)

# The names that the wire has for tinygrad's dtypes and ops.
DTYPES = {
    dtypes.bool: "bool",
    dtypes.int8: "i8",
    dtypes.uint8: "u8",
    dtypes.int16: "i16",
    dtypes.uint16: "u16",
    dtypes.int32: "i32",
    dtypes.uint32: "u32",
    dtypes.int64: "i64",
    dtypes.uint64: "u64",
    dtypes.half: "f16",
    dtypes.bfloat16: "bf16",
    dtypes.float32: "f32",
    dtypes.float64: "f64",
    dtypes.fp8e4m3: "e4m3",
    dtypes.fp8e5m2: "e5m2",
    dtypes.fp8e4m3fnuz: "e4m3fnuz",
    dtypes.fp8e5m2fnuz: "e5m2fnuz",
}

ARITHMETIC = {
    Ops.CAST: "cast",
    Ops.BITCAST: "bitcast",
    Ops.WHERE: "where",
    Ops.CMPLT: "lt",
    Ops.CMPEQ: "eq",
    Ops.CMPNE: "ne",
    Ops.NEG: "neg",
    Ops.ADD: "add",
    Ops.SUB: "sub",
    Ops.MUL: "mul",
    Ops.CDIV: "div",
    Ops.FDIV: "div",
    Ops.CMOD: "mod",
    Ops.AND: "and",
    Ops.OR: "or",
    Ops.XOR: "xor",
    Ops.SHL: "shl",
    Ops.SHR: "shr",
    Ops.MULACC: "fma",
    Ops.RECIPROCAL: "recip",
    Ops.SQRT: "sqrt",
    Ops.EXP2: "exp2",
    Ops.LOG2: "log2",
    Ops.SIN: "sin",
    Ops.TRUNC: "trunc",
}


def concrete(dtype: DType) -> DType:
    """Gives a width to the dtypes of constants and indices, which tinygrad leaves without one."""
    return dtypes.int32 if dtype is dtypes.weakint else strong_dtype(dtype)


@dataclass(eq=False, slots=True)
class Value:
    """A value is an instruction, and its result if it has one. docs/programs.md has the ops."""

    op: str
    dtype: DType
    lanes: int
    operands: tuple[object, ...]  # Values, and then numbers and names
    label: int  # those that were made later have higher ones
    depth: int  # of the loop that it is made in
    is_effect: bool = False  # it is kept even if nothing uses it
    bounds: tuple[int, int] = INT32
    zero_unless: Value | None = None  # the gate of the load that it comes from


@dataclass
class Program:
    """A loop's instructions stand between its `range` and its `end`."""

    parameters: dict[UOp, Value] = field(default_factory=dict)  # by tinygrad's PARAMs
    body: list[Value] = field(default_factory=list)


class Sum(NamedTuple):
    """A sum is an int32: a constant plus multiples of values, in the order that those were made.

    For example, 4 * row + 3 is Sum(3, ((row, 4),)).
    """

    constant: int = 0
    terms: tuple[tuple[Value, int], ...] = ()

    @staticmethod
    def of(value: Value) -> Sum:
        return Sum(0, ((value, 1),))

    def plus(self, other: Sum | int, factor: int = 1) -> Sum:
        """Returns self + other * factor."""
        if isinstance(other, int):
            return Sum(self.constant + other * factor, self.terms)
        if not other.terms:
            return Sum(self.constant + other.constant * factor, self.terms)
        if not self.terms:
            return other.times(factor).plus(self.constant)
        terms = dict(self.terms)
        for value, multiple in other.terms:
            terms[value] = terms.get(value, 0) + multiple * factor
        kept = sorted([term for term in terms.items() if term[1]], key=lambda term: term[0].label)
        return Sum(self.constant + other.constant * factor, tuple(kept))

    def times(self, factor: int) -> Sum:
        if factor == 1:
            return self
        terms = [(value, multiple * factor) for value, multiple in self.terms] if factor else ()
        return Sum(self.constant * factor, tuple(terms))

    def bounds(self) -> tuple[int, int]:
        least = most = self.constant
        for value, multiple in self.terms:
            low, high = value.bounds
            if multiple < 0:
                low, high = high, low
            least += multiple * low
            most += multiple * high
        return least, most

    def within(self, least: int, most: int) -> bool:
        low, high = self.bounds()
        return least <= low and high <= most

    def split(self, unit: int) -> tuple[Sum, Sum]:
        """Returns a high and a low part, such that this sum is high * unit + low."""
        high = tuple((value, times // unit) for value, times in self.terms if times % unit == 0)
        low = tuple(term for term in self.terms if term[1] % unit)
        return Sum(self.constant // unit, high), Sum(self.constant % unit, low)
