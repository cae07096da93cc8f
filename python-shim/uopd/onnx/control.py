"""If, Loop and Scan. An entry is a fixed list of calls, so loops are unrolled."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
from onnx import GraphProto
from tinygrad.tensor import Tensor

from uopd.onnx.graph import Array
from uopd.onnx.operators.shapes import stack
from uopd.onnx.values import Known, Value, tensor_of

MOST_TRIPS = 4096


class Scope(Protocol):
    """What a subgraph sees of the graph around it."""

    def call(
        self, graph: GraphProto, arguments: Sequence[Value] = (), when: Tensor | None = None
    ) -> list[Value]:
        """Runs a subgraph. Its indices need be valid only if `when` holds."""

    def known(self, array: Array) -> Known: ...


def branch(
    scope: Scope, condition: Value, *, then_branch: GraphProto, else_branch: GraphProto
) -> list[Value]:
    if isinstance(condition, Known):
        return scope.call(then_branch if condition.array().item() else else_branch)
    holds = tensor_of(condition).reshape(())
    first = map(tensor_of, scope.call(then_branch, when=holds))
    second = map(tensor_of, scope.call(else_branch, when=holds.logical_not()))
    pairs = list(zip(first, second, strict=True))
    if any(not isinstance(a, Tensor) or a.shape != b.shape for a, b in pairs):
        raise ValueError("its branches differ in shape, and its condition comes from an input")
    return [holds.where(a, b) for a, b in pairs]


def loop(
    scope: Scope, trips: Value, condition: Value, *initial: Value, body: GraphProto
) -> list[Value]:
    carried, scanned = list(initial), []
    most = None if trips is None else int(_number(trips, "its number of trips"))
    goes_on: Value = scope.known(np.array(True)) if condition is None else condition
    for trip in itertools.count():
        if most is not None and trip >= most:
            break
        if condition is not None and not _number(goes_on, "its condition"):
            break
        if trip == MOST_TRIPS:
            raise ValueError(f"it makes over {MOST_TRIPS} trips, which is too many to unroll")
        number = scope.known(np.array(trip, np.int64))
        goes_on, *results = scope.call(body, [number, goes_on, *carried])
        carried = [_stored(value) for value in results[: len(initial)]]
        scanned.append(results[len(initial) :])
    return [*carried, *map(_stacked, zip(*scanned, strict=True))]


def scan(
    scope: Scope,
    *inputs: Value,
    body: GraphProto,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Value]:
    carried, scanned = list(inputs[:-num_scan_inputs]), []
    sequences = []
    for value, axis, backward in itertools.zip_longest(
        inputs[-num_scan_inputs:], scan_input_axes, scan_input_directions
    ):
        sequence = _move_axis(tensor_of(value), axis or 0, 0)
        sequences.append(sequence.flip(0) if backward else sequence)
    if sequences[0].shape[0] > MOST_TRIPS:
        raise ValueError(f"it makes over {MOST_TRIPS} trips, which is too many to unroll")
    for trip in range(int(sequences[0].shape[0])):
        results = scope.call(body, [*carried, *(sequence[trip] for sequence in sequences)])
        carried = [_stored(value) for value in results[: len(carried)]]
        scanned.append(results[len(carried) :])
    outputs = [
        _move_axis(_stacked(values[::-1] if backward else values), 0, axis or 0)
        for values, axis, backward in itertools.zip_longest(
            zip(*scanned, strict=True), scan_output_axes, scan_output_directions
        )
    ]
    return [*carried, *outputs]


def _number(value: Value, what: str) -> Any:
    if not isinstance(value, Known):
        raise ValueError(f"{what} comes from the values of an input, but must be known beforehand")
    return value.array().item()


def _stored(value: Value) -> Value:
    """Ends a kernel at the end of a trip, so that none grows with the number of trips."""
    if isinstance(value, Known):
        value.array()
    return value.contiguous() if isinstance(value, Tensor) else value


def _stacked(values: Sequence[Value]) -> Tensor:
    return stack([tensor_of(value) for value in values])


def _move_axis(tensor: Tensor, source: int, target: int) -> Tensor:
    order = list(range(tensor.ndim))
    order.insert(target % tensor.ndim, order.pop(source))
    return tensor.permute(order)


CONTROL: dict[str, Callable[..., list[Value]]] = {"If": branch, "Loop": loop, "Scan": scan}
