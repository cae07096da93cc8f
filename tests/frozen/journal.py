"""A model whose every result shows the whole of its caller's state, in integers.

A step writes `x * factor` at position `at` of a history, which lies in pages, and counts itself in
a slot. It gives the sum of the history so far, the count, and the first of those as `next`.

    python -m frozen.journal FILE FACTOR ROWS CLIENTS POSITIONS
"""

import sys

import numpy as np

import uopd

WIDTH, LENGTH, PAGE = 8, 250, 64


def frozen(factor=3):
    from tinygrad import Tensor, Variable

    history = np.zeros((2, LENGTH, WIDTH), np.int32)
    history, steps, weight = (Tensor(each).realize() for each in (history, [0], [factor]))

    def step(x, at):
        history[:, at : at + 1].assign((x * weight).expand(2, 1, WIDTH)).realize()
        total = history[1, : at + 1].sum(0)
        return {"total": total, "steps": steps.assign(steps + 1), "next": total % 5}

    at = Variable("at", 0, LENGTH - 1).bind(0)
    return uopd.freeze(step, x=np.zeros(WIDTH, np.int32), at=at).name({"steps": steps})


def history_name(model):
    return next(name for name, array in model.state.items() if array.size == 2 * LENGTH * WIDTH)


class Journal:
    """What a caller's results should be."""

    def __init__(self, factor=3):
        self.factor, self.history, self.steps = factor, np.zeros((LENGTH, WIDTH), np.int32), 0

    def step(self, x, at):
        self.history[at] = np.asarray(x) * self.factor
        self.steps += 1
        total = self.history[: at + 1].sum(0)
        return {"total": total, "steps": [self.steps], "next": total % 5}

    def rounds(self, count, x, at):
        for number in range(count):
            yield (result := self.step(x, at + number))
            x = result["next"]


def looped(model, count, x, at):
    return model.loop(count, inputs={"x": x, "at": at}, feed={"x": "next"}, advance={"at": 1})


if __name__ == "__main__":
    factor, rows, clients, positions = map(int, sys.argv[2:])
    frozen(factor).together(rows, clients=clients, positions=positions).save(sys.argv[1])
