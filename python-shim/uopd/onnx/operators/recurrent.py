"""RNN, GRU and LSTM, unrolled over time. The inputs of all steps are projected by one matmul."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tinygrad.tensor import Tensor

from uopd.onnx.operators.shapes import stack
from uopd.onnx.operators.table import Site, operator, tinygrads
from uopd.onnx.values import shape_of

Activation = Callable[[Tensor], Tensor]
State = tuple[Tensor, ...]  # the hidden state, and for an LSTM the cell's

ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "relu": Tensor.relu,
    "tanh": Tensor.tanh,
    "sigmoid": Tensor.sigmoid,
    "affine": lambda x, alpha=1.0, beta=0.0: alpha * x + beta,
    "leakyrelu": tinygrads("LeakyRelu"),
    "thresholdedrelu": tinygrads("ThresholdedRelu"),
    "scaledtanh": lambda x, alpha=1.0, beta=1.0: alpha * (beta * x).tanh(),
    "hardsigmoid": tinygrads("HardSigmoid"),
    "elu": Tensor.elu,
    "softsign": Tensor.softsign,
    "softplus": lambda x: x.softplus(),
}


@dataclass(frozen=True)
class Direction:
    """What a cell needs, for one direction through time."""

    number: int
    weights: Tensor  # for the hidden state
    bias: Tensor | None  # likewise
    activations: Sequence[Activation]
    limit: float | None

    def recur(self, hidden: Tensor, gates: slice = slice(None)) -> Tensor:
        return hidden.linear(self.weights[gates].T, None if self.bias is None else self.bias[gates])

    def gate(self, activation: int, x: Tensor) -> Tensor:
        clipped = x if self.limit is None else x.clip(-self.limit, self.limit)
        return self.activations[activation](clipped)


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[Activation]:
    """Each function takes the next alpha and beta, if it has such a parameter."""
    left = {"alpha": list(alphas), "beta": list(betas)}
    functions: list[Activation] = []
    for name in names:
        function = ACTIVATIONS[name.lower()]
        taken = [key for key in inspect.signature(function).parameters if left.get(key)]
        functions.append(functools.partial(function, **{key: left[key].pop(0) for key in taken}))
    return functions


def _unroll(
    site: Site,
    cell: Callable[[Direction, Tensor, State], State],
    default_activations: list[str],
    inputs: tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None],
    initial: Sequence[Tensor | None],
    *,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
) -> tuple[Tensor, ...]:
    x, w, r, bias, lengths = inputs
    if layout:
        x = x.transpose(0, 1)
        initial = [None if each is None else each.transpose(0, 1) for each in initial]
    (steps, batch, _), (directions, width, hidden_size) = shape_of(x), shape_of(r)
    names = activations or default_activations * directions
    functions = _activations(names, activation_alpha, activation_beta)
    zeros = Tensor.zeros(batch, hidden_size, dtype=x.dtype, buffer=False)
    if lengths is not None:
        site.checked(lengths, steps + 1, least=0)
        lengths = lengths.unsqueeze(1)
    sequences, finals = [], []
    for number in range(directions):
        own = functions[number * len(default_activations) :]
        way = Direction(
            number, r[number], None if bias is None else bias[number, width:], own, clip
        )
        projected = x.linear(w[number].T, None if bias is None else bias[number, :width])
        projected = projected.contiguous()
        state = tuple(zeros if each is None else each[number] for each in initial)
        outputs = [zeros] * steps
        for time in range(steps)[:: -1 if number or direction == "reverse" else 1]:
            new = cell(way, projected[time], state)
            if lengths is not None:
                new = tuple((time < lengths).where(a, b) for a, b in zip(new, state, strict=True))
            state = tuple(each.contiguous() for each in new)
            outputs[time] = state[0] if lengths is None else (time < lengths).where(state[0], 0)
        sequences.append(stack(outputs))
        finals.append(state if lengths is None else [(lengths > 0).where(s, 0) for s in state])
    y, states = stack(sequences, 1), [stack(each) for each in zip(*finals, strict=True)]
    if layout:
        return y.permute(2, 0, 1, 3), *(each.transpose(0, 1) for each in states)
    return y, *states


@operator("RNN")
def rnn(
    site: Site,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    def cell(way: Direction, projected: Tensor, state: State) -> State:
        return (way.gate(0, projected + way.recur(state[0])),)

    return _unroll(site, cell, ["Tanh"], (x, w, r, bias, lengths), [hidden], **attributes)


@operator("GRU")
def gru(
    site: Site,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    gates, rest = slice(2 * shape_of(r)[2]), slice(2 * shape_of(r)[2], None)

    def cell(way: Direction, projected: Tensor, state: State) -> State:
        (old,) = state
        recurred = way.recur(old, slice(None) if linear_before_reset else gates).contiguous()
        update, reset = way.gate(0, projected[:, gates] + recurred[:, gates]).chunk(2, 1)
        kept = reset * recurred[:, rest] if linear_before_reset else way.recur(reset * old, rest)
        return ((1 - update) * way.gate(1, projected[:, rest] + kept) + update * old,)

    inputs = x, w, r, bias, lengths
    return _unroll(site, cell, ["Sigmoid", "Tanh"], inputs, [hidden], **attributes)


@operator("LSTM")
def lstm(
    site: Site,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    memory: Tensor | None = None,
    peepholes: Tensor | None = None,
    input_forget: int = 0,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    def cell(way: Direction, projected: Tensor, state: State) -> State:
        def gate(place: int, seen: Tensor) -> Tensor:
            if peepholes is None:
                return way.gate(0, sums[place])
            return way.gate(0, sums[place] + peepholes[way.number].chunk(3)[place] * seen)

        old_hidden, old = state
        sums = (projected + way.recur(old_hidden)).contiguous().chunk(4, 1)
        admitted = gate(0, old)
        kept = 1 - admitted if input_forget else gate(2, old)
        new = kept * old + admitted * way.gate(1, sums[3])
        return gate(1, new) * way.activations[2](new), new

    inputs = x, w, r, bias, lengths
    return _unroll(site, cell, ["Sigmoid", "Tanh", "Tanh"], inputs, [hidden, memory], **attributes)
