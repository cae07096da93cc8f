"""Composes a random program from the motifs that have registered themselves."""

from tinygrad import Tensor

from differential.bounded import FLOATS, Bounded
from differential.graph import Graph, Value

MOTIFS = []


def motif(*wishes, weight=1):
    """`wishes` are rewrites and schedules that it could take, and would seldom get by chance."""

    def register(function):
        MOTIFS.extend([(function, wishes)] * weight)
        return function

    return register


class Program(Graph):
    def __init__(self, seed):
        super().__init__(seed)
        self.dtype = self.pick("float32", "float32", "half", "half", "bfloat16")
        self.rows, self.depth = self.pick(1, 5, 33, 40, 64), self.pick(16, 24, 32, 64)
        self.columns = self.pick(32, 40, 64, 77)
        self.made, self.outputs, self.names, self.wishes = [], [], [], []
        for _ in range(self.pick(1, 2, 2, 3)):
            function, wishes = self.pick(*MOTIFS)
            self.names.append(function.__name__)
            self.wishes += [wish for wish in wishes if self.chance(0.5)]
            results = function(self)
            self.made += [each for each in results if each.dtype in FLOATS]
            self.outputs += results
        used = {source for value in self.outputs for source in ancestors(value)}
        self.outputs = [each for each in self.outputs if each not in used or self.chance(0.3)]

    def operand(self, *shape, dtype=None):
        fitting = [each for each in self.made if each.shape == shape]
        if fitting and self.chance(0.7):
            return self.pick(*fitting).cast(dtype or self.dtype)
        return self.data(dtype or self.dtype, *shape)

    def scores(self):
        """Gives a product, or an elementwise expression of the same shape."""
        if self.chance(0.3):
            x = self.operand(self.rows, self.columns)
            return x * self.operand(self.columns) + self.operand(self.columns)
        return self.operand(self.rows, self.depth) @ self.operand(self.columns, self.depth).T

    def function(self, **tensors):
        built = dict(
            zip(self.inputs, (tensors[f"in{n}"] for n in range(len(tensors))), strict=True)
        )
        results = [each.tensor(built) for each in self.outputs]
        results = [each.float() if each.is_floating_point() else each for each in results]
        named = {f"out{n}": each.clone() for n, each in enumerate(results)}
        Tensor.realize(*named.values())
        return named


def ancestors(value):
    return {each for source in value.sources for each in (source, *ancestors(source))}


def gradient(expected, result, of, pushed):
    return Value(expected, lambda y, x, g: y.gradient(x, gradient=g)[0], result, of, pushed)


def lowered(scores):
    return scores.apply(lambda s: s - s.max(-1, keepdim=True).detach(), Bounded.less_its_maximum)


def normalised(powers):
    return powers * powers.reduced("sum", -1, True).call("reciprocal")
