"""A program's values. Each can be built from the inputs as a Tensor, and has its reference."""

import operator

import numpy as np
from tinygrad import Tensor

from differential.bounded import FLOATS, Bounded, nearest, wider


class Value:
    def __init__(self, expected, build, *sources):
        """`build` makes its Tensor from those of the sources."""
        self.expected, self.build, self.sources = expected, build, sources
        self.shape, self.dtype = expected.shape, expected.dtype

    def tensor(self, built):
        if self not in built:
            built[self] = self.build(*(source.tensor(built) for source in self.sources))
        return built[self]

    def apply(self, on_tensors, on_references=None, *others):
        """With one function, that serves for both."""
        references = (each.expected for each in (self, *others))
        return Value((on_references or on_tensors)(*references), on_tensors, self, *others)

    def moved(self, on_tensors, on_arrays=None):
        return self.apply(on_tensors, lambda x: x.moved(on_arrays or on_tensors))

    def __add__(self, other):
        return self.apply(operator.add, None, other)

    def __sub__(self, other):
        return self.apply(operator.sub, None, other)

    def __mul__(self, other):
        return self.apply(operator.mul, None, other)

    def __matmul__(self, other):
        dtype = wider(self.dtype, other.dtype)
        return self.cast(dtype).apply(operator.matmul, None, other.cast(dtype))

    def __gt__(self, other):
        return self.apply(operator.gt, None, other)

    def __neg__(self):
        return self.apply(operator.neg)

    def __getitem__(self, index):
        return self.moved(lambda x: x[index])

    @property
    def T(self):
        return self.moved(lambda x: x.transpose(-1, -2), lambda a: a.swapaxes(-1, -2))

    def cast(self, dtype):
        return self.apply(lambda x: x.cast(dtype))

    def call(self, method):
        return self.apply(operator.methodcaller(method))

    def scaled(self, constant):
        return self.apply(lambda x: x * constant, lambda x: x.scaled(constant))

    def stored(self):
        return self.apply(Tensor.contiguous, lambda x: x)

    def reduced(self, method, axis, keep=False):
        return self.apply(operator.methodcaller(method, axis, keep))

    def where(self, yes, no):
        """`no` may be a number."""
        if isinstance(no, Value):
            return self.apply(lambda c, a, b: c.where(a, b), None, yes, no)
        number = Bounded(nearest(no, yes.dtype), yes.dtype)
        return self.apply(lambda c, a: c.where(a, no), lambda c, a: c.where(a, number), yes)

    def hiding_nans(self):
        return self.apply(lambda x: x, Bounded.without_nans)


class Graph:
    """Makes inputs, whose data is as awkward as users' can be."""

    def __init__(self, seed):
        self.random, self.inputs = np.random.default_rng(seed), {}

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def chance(self, probability):
        return self.random.random() < probability

    def given(self, array, dtype):
        array = nearest(array, dtype) if dtype in FLOATS else np.asarray(array).astype(dtype)
        value = Value(Bounded(array, dtype), None)
        self.inputs[value] = array.astype(np.float32 if dtype == "bfloat16" else dtype)
        return value

    def mask(self, *shape):
        return self.given(self.random.random(shape) < self.pick(0.3, 0.8), "bool")

    def data(self, dtype, *shape, kind=None):
        random, decades = self.random, 1.2 if dtype == "half" else 7
        array, few = random.standard_normal(shape), random.random(shape) < 2 / np.prod(shape)
        kinds = "normal", "normal", "normal", "ties", "wide", "large", "fill", "special", "sparse"
        match kind or self.pick(*kinds):
            case "ties":
                array = random.integers(-2, 3, shape)
            case "wide":
                array = array * 10 ** random.uniform(-decades, decades, shape[-1:])
            case "large":
                array = np.round(array * 10**decades)
            case "fill":
                array[few] = -FLOATS[dtype][1]
            case "special":
                array[few] = self.pick(np.inf, -np.inf, np.nan)
            case "sparse":
                array = np.arange(shape[-1]) == random.integers(shape[-1], size=(*shape[:-1], 1))
        return self.given(array, dtype)

    def tensors(self):
        """Gives the inputs by name, on the default device."""
        pairs = enumerate(self.inputs.items())
        return {f"in{n}": Tensor(array).cast(value.dtype).realize() for n, (value, array) in pairs}
