"""Contractions of plain matrices, which the wire's `product` op leaves to the device's schedule."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from tinygrad.dtype import DType, dtypes
from tinygrad.uop.ops import Ops, UOp

from uopd.backend.tile_block import THREADS, Block, Share
from uopd.backend.tile_builder import VECTOR_BYTES, Sum, UnsupportedError, Value
from uopd.backend.tile_contraction import Axes, Contraction, Operand, Product, size
from uopd.backend.tile_expression import Evaluator, conjuncts, loads_of
from uopd.backend.tile_layout import log2

# As in docs/programs.md.
RUN = 8  # neighbouring sums that a thread holds
MOST_DEPTH = 1 << 20


class Shape(NamedTuple):
    m: int
    n: int

    def __str__(self) -> str:
        return f"product_{self.m}x{self.n}"


SHAPES = [Shape(128, 256), Shape(256, 128), Shape(128, 128), Shape(64, 256), Shape(64, 128)]


def take_stride(terms: list[UOp], axes: Axes) -> int:
    """Removes the terms of an index that make `axes` one axis, and returns its stride."""
    strides = []
    for axis in axes:
        own = [term for term in terms if axis in term.ranges]
        if len(own) != 1 or own[0] not in (axis, axis * own[0].const_factor()):
            raise UnsupportedError
        terms.remove(own[0])
        strides.append(own[0].const_factor())
    pairs = zip(itertools.pairwise(strides), axes, strict=False)
    if strides[0] < 0 or any(outer != inner * size([axis]) for (inner, outer), axis in pairs):
        raise UnsupportedError
    return strides[0]


class ProductKernel(Block):
    """Raises UnsupportedError unless every operand is a matrix that can be copied in vectors:
    along k, or with `across_k` either way."""

    def __init__(self, contraction: Contraction, shape: Shape, across_k: bool) -> None:
        self.shape, self.across_k = shape, across_k
        m, n = ([(axis, i) for i in range(log2(getattr(shape, axis)))] for axis in "mn")
        super().__init__(contraction, {"m": m, "n": n}, THREADS)
        run, rest = n[: log2(RUN)], n[log2(RUN) :] + m
        fixed = dict(zip(rest, self.thread_bits, strict=False))
        share = Share(run + rest[len(fixed) :], fixed, self.builder.true)
        self.finish({p.reduction: self.sum(p) for p in contraction.products}, share)

    def sum(self, product: Product) -> list[Value]:
        builder, count = self.builder, self.shape.m * self.shape.n // THREADS
        pairs = zip(product.operands, self.axes.values(), strict=True)
        matrices = [self.matrix(operand, side, product.k) for operand, side in pairs]
        sums = builder.pinned("private", dtypes.float32, count)
        tile = (builder.integer(self.tile[axis]) for axis in "mn")
        builder.effect("product", sums, *matrices, *tile, *self.shape)
        return builder.load(sums, dtypes.float32, list(map(Sum, range(count))))

    def matrix(self, operand: Operand, side: Axes, k: Axes) -> Value:
        dtype: DType = self.contraction.dtype
        load = operand.narrowed(dtype)
        if load.op is not Ops.INDEX or len(load.src) != 2 or operand.mask or size(k) > MOST_DEPTH:
            raise UnsupportedError
        buffer, index = load.src
        if buffer.dtype is not dtype or conjuncts(index.get_valid()) or loads_of(index):
            raise UnsupportedError
        terms = list(index.get_idx().split_uop(Ops.ADD))
        strides = take_stride(terms, side), take_stride(terms, k)
        start, evaluator = Sum(), Evaluator(self.parameters, [self.batch])
        for term in terms:
            start = start.plus(evaluator.sums(term)[0])
        reach = (size(side) - 1) * strides[0] + (size(k) - 1) * strides[1]
        steps = max(strides), start.constant, *(multiple for _, multiple in start.terms)
        if (
            (min(strides) if self.across_k else strides[1]) != 1
            or any(step * dtype.itemsize % VECTOR_BYTES for step in steps)
            or buffer.max_numel() >= 2**31
            or not start.within(0, buffer.max_numel() - 1 - reach)
        ):
            raise UnsupportedError
        numbers = map(self.builder.integer, (start, self.extent(side), self.extent(k)))
        matrix = self.builder.label(dtype)
        self.builder.effect(
            f"%{matrix.label} = matrix", self.parameters[buffer], *numbers, *strides
        )
        return matrix
