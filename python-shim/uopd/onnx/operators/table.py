"""What an operator is, and which one a node gets."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from onnx import NodeProto
from tinygrad.dtype import DType, dtypes
from tinygrad.nn.onnx import Domain, OpSetId, onnx_ops, required_input_python_consts
from tinygrad.tensor import Tensor

from uopd.onnx.graph import Array, attributes_of, schema_of
from uopd.onnx.guards import Guard
from uopd.onnx.values import Constants, Known, Value, tensor_of

Function = TypeVar("Function", bound=Callable[..., Any])
Indices = Tensor | Array

MICROSOFT = "com.microsoft"
DOMAINS = "", "ai.onnx.ml", "ai.onnx.preview.training", MICROSOFT
# Of tinygrad's, these have results whose shapes depend on values, or need its own runner.
LEFT_OUT = "Gradient", "If", "ImageDecoder", "NonZero"


@dataclass(frozen=True)
class Site:
    """The place of a node in its graph. An operator gets it if its first parameter is `site`."""

    node: NodeProto
    opsets: Mapping[str, int]
    readers: Mapping[str, Sequence[tuple[NodeProto, int]]]
    constants: Constants
    guards: list[Guard]
    when: Tensor | None  # whether the node's branch is taken, if that depends on an input

    @property
    def opset(self) -> int:
        return self.opsets.get(self.node.domain, 1)

    def tensor(self, value: Tensor | Array) -> Tensor:
        return value if isinstance(value, Tensor) else self.constants.tensor(value)

    def checked(self, indices: Indices, rows: int, least: int | None = None) -> Indices:
        """Refuses indices outside a table: now if they are known, and otherwise at each call.
        Negative ones count from the end, unless `least` says otherwise."""
        least = -rows if least is None else least
        if isinstance(indices, Tensor):
            taken = indices if self.when is None else self.when.where(indices, 0)
            self.guards.append(Guard(taken, least, rows))
            return indices
        if self.when is None and (outside := indices[(indices < least) | (indices >= rows)]).size:
            raise ValueError(f"the index {outside[0]} is outside a table of {rows} rows")
        return np.asarray(indices % max(rows, 1))


@dataclass(frozen=True)
class Operator:
    """A function that takes a node's inputs by place and its attributes by name. It may raise
    NotImplementedError to leave a node to ONNX's function for it. Inputs are Tensors, but for:

    `known`, the places of those that must be known at conversion, which come as Python values;
    `arrays`, of those that come as NumPy arrays if they are known;
    `measured`, of those whose values do not matter.
    """

    function: Callable[..., Any]
    known: Sequence[int] = ()
    arrays: Sequence[int] = ()
    measured: Sequence[int] = ()

    @functools.cached_property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    def unknown_among(self, attributes: Iterable[str]) -> list[str]:
        if any(each.kind is each.VAR_KEYWORD for each in self._parameters.values()):
            return []
        return [name for name in attributes if name not in self._parameters]

    def apply(self, site: Site, inputs: Sequence[Value]) -> list[Any]:
        attributes = attributes_of(site.node)
        if unknown := self.unknown_among(attributes):
            raise NotImplementedError(f'the attribute "{unknown[0]}" is not supported')
        arguments = [self._argument(site, place, value) for place, value in enumerate(inputs)]
        while arguments and arguments[-1] is None:
            arguments.pop()
        context = [site] if "site" in self._parameters else []
        results = self.function(*context, *arguments, **attributes)
        results = results if isinstance(results, tuple) else (results,)
        return [
            result.cast(dtype) if dtype and isinstance(result, Tensor) else result
            for result, dtype in zip(
                results, _result_dtypes(site, arguments, len(results)), strict=True
            )
        ]

    def _argument(self, site: Site, place: int, value: Value) -> Any:
        if isinstance(value, Known) and place in self.arrays:
            return value.array()
        if isinstance(value, Known) and place in self.known:
            return value.array().tolist()
        if value is not None and place in self.known:
            name = site.node.input[place]
            raise ValueError(
                f'"{name}" must be known beforehand, but comes from an input\'s values'
            )
        return tensor_of(value)


def _result_dtypes(site: Site, arguments: Sequence[Any], count: int) -> list[DType | None]:
    """Where ONNX gives a result the type of an input, tinygrad may have promoted it."""
    if (schema := schema_of(site.node, site.opsets)) is None:
        return [None] * count
    bound: dict[str, DType] = {}
    for formal, argument in zip(schema.inputs, arguments, strict=False):
        if isinstance(argument, Tensor) and formal.is_homogeneous:
            bound.setdefault(formal.type_str, argument.dtype)
    found = [bound.get(formal.type_str) for formal in schema.outputs]
    return (found + [None] * count)[:count]


def tinygrads(name: str, domain: Domain = Domain.ONNX) -> Callable[..., Any]:
    """Returns tinygrad's function for an operator, in its latest version."""
    found = onnx_ops[name]
    if not isinstance(found, dict):
        return found
    versions: list[OpSetId] = [key for key in found if key.domain is domain] or list(found)
    return found[max(versions, key=lambda key: key.version)]


_TABLE: dict[tuple[str | None, str], Operator] = {
    (None, name): Operator(tinygrads(name), required_input_python_consts.get(name, ()))
    for name in onnx_ops
    if name not in LEFT_OUT
}


def operator(
    *names: str, domain: str | None = None, **places: Sequence[int]
) -> Callable[[Function], Function]:
    """Puts a function in the table: for one domain, or else for any that has no other."""

    def register(function: Function) -> Function:
        _TABLE.update({(domain, name): Operator(function, **places) for name in names})
        return function

    return register


def find_operator(node: NodeProto) -> Operator | None:
    if node.domain not in DOMAINS:
        return None
    return _TABLE.get((node.domain, node.op_type)) or _TABLE.get((None, node.op_type))


def only(value: Any) -> Any:
    """Returns a number that may have been given as a list of one."""
    return np.asarray(value).item()


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """Reshapes a vector so that it broadcasts along one axis of an array."""
    return vector.reshape([-1 if place == axis % rank else 1 for place in range(rank)])


def widened(x: Tensor) -> Tensor:
    return x if x.dtype == dtypes.float64 else x.float()
