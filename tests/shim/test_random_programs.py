"""Seeded random tensor programs agree with NumPy, and bit for bit between tiers."""

import os

import numpy as np
import pytest
from tinygrad import Tensor

SEEDS = range(int(os.environ.get("UOPD_RANDOM_PROGRAMS", 16)))
SIZES = (1, 2, 3, 4, 7, 8, 16, 33, 64)


class Program:
    """Steps on a matrix. `x` is a Tensor, and `a` the same in NumPy at the widest precision."""

    def __init__(self, seed, device):
        self.random, self.device = np.random.default_rng(seed), device
        self.dtype = np.dtype(self.pick(["float32", "float32", "float64", "int32", "int64"]))
        self.x, self.a = self.operand(self.pick(SIZES), self.pick(SIZES))
        steps = [self.combine, self.select, self.reduce, self.multiply, self.move, self.store]
        steps += [self.gather, self.curve if self.dtype.kind == "f" else self.bits]
        for _ in range(7):
            self.pick(steps)()

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def operand(self, *shape):
        floating = self.dtype.kind == "f"
        values = (self.random.uniform(-1, 1, shape) * (1 if floating else 100)).astype(self.dtype)
        return Tensor(values, device=self.device), values.astype(float) if floating else values

    def both(self, function, *operands):
        self.x = function(self.x, *(tensor for tensor, _ in operands))
        self.a = function(self.a, *(array for _, array in operands))

    def combine(self):
        other = self.operand(*(self.pick([size, 1]) for size in self.a.shape))
        self.both(self.pick([lambda x, y: x * y + y, lambda x, y: y - x]), other)

    def select(self):
        tensor, array = self.operand(*self.a.shape)
        self.x = (tensor > 0).where(self.x, self.x.maximum(tensor))
        self.a = np.where(array > 0, self.a, np.maximum(self.a, array))

    def curve(self):
        ours, theirs = self.pick(
            [
                (Tensor.sin, np.sin),
                (Tensor.tanh, np.tanh),
                (lambda x: (x * x + 1).log2(), lambda a: np.log2(a * a + 1)),
                (lambda x: (x * x + 1).rsqrt(), lambda a: (a * a + 1) ** -0.5),
            ]
        )
        self.x, self.a = ours(self.x), theirs(self.a)

    def bits(self):
        choices = [lambda x, y: x // (y | 1), lambda x, y: x % (y | 1), lambda x, y: x ^ (y >> 2)]
        self.both(self.pick(choices), self.operand(*self.a.shape))

    def reduce(self):
        axis = self.pick([0, 1])
        if self.pick([True, False]):
            self.x = self.x - self.x.max(axis, keepdim=True)
            self.a = self.a - self.a.max(axis, keepdims=True)
        else:
            self.x = self.x.sum(axis, keepdim=True)
            self.a = self.a.sum(axis, self.a.dtype, keepdims=True)

    def multiply(self):
        self.both(lambda x, y: x @ y, self.operand(self.a.shape[1], self.pick(SIZES)))

    def move(self):
        start, padding = (
            self.random.integers(self.a.shape[0]).item(),
            ((0, 1), (self.pick(SIZES), 0)),
        )
        self.both(self.pick([lambda x: x.T, lambda x: x[start:, ::-1], lambda x: x[::2]]))
        if self.pick([True, False]):
            self.x, self.a = self.x.pad(padding), np.pad(self.a, padding)

    def gather(self):
        rows = self.random.integers(0, self.a.shape[0], self.pick(SIZES), np.int32)
        self.both(lambda x, rows: x[rows], (Tensor(rows, device=self.device), rows))

    def store(self):
        self.x = self.x.contiguous()


@pytest.mark.parametrize("kind", ["cpu", "cpu:gpu"])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_program_is_right_and_the_same_on_both_tiers(devices, kind, seed):
    interpreted, compiled = (
        Program(seed, devices[kind, tier]) for tier in ("interpret", "compile")
    )
    result, expected = interpreted.x.numpy(), interpreted.a
    assert result.tobytes() == compiled.x.numpy().tobytes()
    tolerance = {"float32": 2e-4, "float64": 1e-8}.get(result.dtype.name, 0)
    np.testing.assert_allclose(
        result, expected, rtol=0, atol=tolerance * max(1, abs(expected).max())
    )
