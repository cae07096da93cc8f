"""Runs a graph's nodes on Tensors, for one set of sizes.

A node whose inputs are all known at conversion gives a Known. So shapes are worked out on the host,
and an `If` on a size runs only the branch that it takes.
"""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, helper
from onnx.numpy_helper import to_array
from tinygrad.tensor import Tensor

from uopd.library import UopdError
from uopd.onnx import functions
from uopd.onnx.control import CONTROL
from uopd.onnx.graph import Array, attributes_of, describe, readers_in
from uopd.onnx.guards import Guard
from uopd.onnx.operators import Operator, Site, find_operator
from uopd.onnx.values import TYPE_CODES, Constants, Known, Value, numpy_dtype, shape_of, tensor_of

LARGEST_FOLDED = 8  # elements; that takes in shapes, and leaves masks and weights as expressions


@dataclass(frozen=True)
class Interpreter:
    """One scope of a graph. Those of its subgraphs add to the same `guards`."""

    constants: Constants
    opsets: Mapping[str, int]
    values: ChainMap[str, Value]
    guards: list[Guard] = field(default_factory=list)
    when: Tensor | None = None  # whether this scope is taken, if that depends on an input

    def known(self, array: Array) -> Known:
        return self.constants.known(array)

    def call(
        self, graph: GraphProto, arguments: Sequence[Value] = (), when: Tensor | None = None
    ) -> list[Value]:
        values: dict[str, Value] = {t.name: self.known(to_array(t)) for t in graph.initializer}
        values.update(zip((value.name for value in graph.input), arguments, strict=False))
        if self.when is not None:
            when = self.when if when is None else self.when & when
        return replace(self, values=self.values.new_child(values), when=when).run(graph)

    def run(self, graph: GraphProto) -> list[Value]:
        readers = readers_in(graph)
        for node in graph.node:
            site = Site(node, self.opsets, readers, self.constants, self.guards, self.when)
            try:
                results = self._run_node(site, [self.values[n] if n else None for n in node.input])
                self.values.update({n: results[i] for i, n in enumerate(node.output) if n})
            except Exception as error:  # tinygrad and NumPy have many ways to refuse
                cause = str(error) or type(error).__name__
                raise UopdError(f"{describe(node)}: {cause}") from error
        return [self.values[value.name] for value in graph.output]

    def _run_node(self, site: Site, inputs: list[Value]) -> list[Value]:
        node = site.node
        if not node.domain and node.op_type in CONTROL:
            return CONTROL[node.op_type](self, *inputs, **attributes_of(node))
        operator = find_operator(node)
        known = {n: v for n, v in zip(node.input, inputs, strict=True) if isinstance(v, Known)}
        has_unknown = any(name and name not in known for name in node.input)
        if has_unknown or not functions.can_evaluate(node, self.opsets):
            return self._compute(site, operator, inputs)

        @functools.cache
        def fold() -> list[Any]:
            arrays = {name: value.array() for name, value in known.items()}
            return functions.evaluate(node, self.opsets, arrays)

        only_on_host = operator is None and not functions.is_function(node, self.opsets)
        if only_on_host or (_are_small(known.values()) and _are_small(fold())):
            return [None if array is None else self.known(array) for array in fold()]
        results = self._compute(site, operator, inputs)
        return [_with_array(result, fold, place) for place, result in enumerate(results)]

    def _compute(self, site: Site, operator: Operator | None, inputs: list[Value]) -> list[Value]:
        """An operator leaves what it does not do to ONNX's function for it, if there is one."""
        try:
            if operator is None:
                raise NotImplementedError("the operator is not supported")
            results = operator.apply(site, inputs)
        except NotImplementedError:
            if not functions.is_function(site.node, self.opsets):
                raise
            return self._expand(site.node, inputs)
        return [self._settled(result) for result in results]

    def _expand(self, node: NodeProto, inputs: list[Value]) -> list[Value]:
        values = {name: value for name, value in zip(node.input, inputs, strict=True) if name}
        tensors = {name: tensor_of(value) for name, value in values.items()}
        typed = [
            helper.make_tensor_value_info(name, TYPE_CODES[tensor.dtype], shape_of(tensor))
            for name, tensor in tensors.items()
        ]
        model = functions.expand(node, self.opsets, typed)
        opsets = {each.domain: each.version for each in model.opset_import}
        results = iter(replace(self, opsets=opsets, values=ChainMap(values)).run(model.graph))
        return [next(results) if name else None for name in node.output]

    def _settled(self, result: Value | Array) -> Value:
        """An array with no elements is known, whatever it was computed from."""
        if isinstance(result, Tensor) and not result.numel():
            result = np.zeros(shape_of(result), numpy_dtype(result.dtype))
        return self.known(result) if isinstance(result, np.ndarray) else result


def _are_small(values: Any) -> bool:
    return all(value is None or value.size <= LARGEST_FOLDED for value in values)


def _with_array(result: Value, arrays: Callable[[], list[Array]], place: int) -> Value:
    if not isinstance(result, Tensor):
        return result
    return Known(shape_of(result), lambda: arrays()[place], lambda: result)
