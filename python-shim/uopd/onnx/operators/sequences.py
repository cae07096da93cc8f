"""Sequences and optional values within a graph. A sequence is a list, of a known length."""

from __future__ import annotations

from typing import Any

import numpy as np
from tinygrad.tensor import Tensor

from uopd.onnx.graph import Array
from uopd.onnx.operators.shapes import concatenate, stack
from uopd.onnx.operators.table import only, operator


@operator("SequenceConstruct", "SequenceEmpty")
def construct(*tensors: Tensor, dtype: int = 0) -> list[Tensor]:
    return list(tensors)


@operator("SequenceLength", measured=[0])
def length(sequence: list[Tensor]) -> Array:
    return np.array(len(sequence), np.int64)


@operator("SequenceAt", known=[1])
def at(sequence: list[Tensor], position: Any) -> Tensor:
    return sequence[int(only(position))]


@operator("SequenceInsert", known=[2])
def insert(sequence: list[Tensor], tensor: Tensor, position: Any = None) -> list[Tensor]:
    place = len(sequence) if position is None else only(position)
    return [*sequence[:place], tensor, *sequence[place:]]


@operator("SequenceErase", known=[1])
def erase(sequence: list[Tensor], position: Any = -1) -> list[Tensor]:
    rest = list(sequence)
    del rest[only(position)]
    return rest


@operator("SplitToSequence", known=[1])
def split(x: Tensor, sizes: Any = None, axis: int = 0, keepdims: int = 1) -> list[Tensor]:
    if sizes is not None:
        return list(x.split(sizes, axis))
    return [part if keepdims else part.squeeze(axis) for part in x.split(1, axis)]


@operator("ConcatFromSequence")
def concat(sequence: list[Tensor], axis: int, new_axis: int = 0) -> Tensor:
    return stack(sequence, axis) if new_axis else concatenate(sequence, axis)


@operator("Optional", "OptionalGetElement")
def optional(value: Any = None, type: Any = None) -> Any:
    return value


@operator("OptionalHasElement", measured=[0])
def has_element(value: Any = None) -> Array:
    return np.array(value is not None)
