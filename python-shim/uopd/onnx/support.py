"""Finds, before any work is done, all that keeps a graph from being converted."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Sequence

from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper

from uopd.library import UopdError
from uopd.onnx import functions
from uopd.onnx.control import CONTROL
from uopd.onnx.graph import Graph, attributes_of, describe, is_array, schema_of, subgraphs
from uopd.onnx.operators import find_operator
from uopd.onnx.values import DTYPES

Sources = frozenset[str]  # the graph's inputs on whose values a value depends
Scope = ChainMap[str, Sources]
NONE = Sources()
TYPE_ATTRIBUTES = "to", "output_dtype"


class Support:
    """`deciding` has each input whose values decide a shape, with the first node that shows it."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.faults: dict[str, None] = {}
        self.deciding: dict[str, str] = {}
        for value in graph.proto.input:
            self._check_port("input", value)
            if value.type.HasField("tensor_type") and not is_array(value):
                self._fault(f'input "{value.name}" has no stated type or number of axes')
        for value in graph.proto.output:
            self._check_port("output", value)
        for name, weight in graph.weights.items():
            if name in graph.readers:
                self._check_type("a weight", helper.np_dtype_to_tensor_dtype(weight.dtype))
        scope = ChainMap(dict.fromkeys(graph.weights, NONE))
        scope.update({name: Sources([name]) for name in graph.defaults})
        self._walk(graph.proto, scope, [Sources([value.name]) for value in graph.proto.input])
        for name, node in self.deciding.items():
            if name not in graph.defaults:
                self._fault(
                    f'the values of input "{name}" decide a shape or a setting of {node}, '
                    "which an entry must know beforehand; make that a constant in the file"
                )

    def require(self) -> None:
        if self.faults:
            raise UopdError("it cannot be converted:" + "".join(f"\n  {f}" for f in self.faults))

    def _fault(self, text: str) -> None:
        self.faults[text] = None

    def _check_port(self, role: str, value: ValueInfoProto) -> None:
        if value.type.WhichOneof("value") not in ("tensor_type", None):
            self._fault(f'{role} "{value.name}" is not a tensor')
        self._check_type(f'{role} "{value.name}"', value.type.tensor_type.elem_type)

    def _check_type(self, what: str, code: int) -> None:
        if code and code not in DTYPES:
            name = (
                TensorProto.DataType.Name(code) if code in TensorProto.DataType.values() else code
            )
            self._fault(f"{what} has the type {str(name).lower()}, which is not supported")

    def _walk(self, graph: GraphProto, outer: Scope, arguments: Sequence[Sources]) -> list[Sources]:
        scope = outer.new_child({tensor.name: NONE for tensor in graph.initializer})
        scope.update(zip((value.name for value in graph.input), arguments, strict=False))

        def look_up(name: str) -> Sources:
            if name and name not in scope:
                self._fault(f'"{name}" is used before any node makes it')
            return scope.get(name, NONE)

        for node in graph.node:
            inputs = [look_up(name) for name in node.input]
            if not node.domain and node.op_type in CONTROL:
                scope.update(zip(node.output, self._control(node, scope, inputs), strict=False))
            else:
                scope.update(dict.fromkeys(node.output, self._node(node, inputs)))
        return [look_up(value.name) for value in graph.output]

    def _control(self, node: NodeProto, scope: Scope, inputs: list[Sources]) -> list[Sources]:
        """Follows one trip of a loop. What shows only on a later one is found as it is run."""
        if node.op_type == "If":
            branches = [self._walk(branch, scope, []) for branch in subgraphs(node)]
            return [_union([*inputs, *each]) for each in zip(*branches, strict=False)]
        if node.op_type == "Scan" and self.graph.opsets.get("", 0) < 9:
            self._fault("the operator Scan is not supported before opset 9")
        results = [each for body in subgraphs(node) for each in self._walk(body, scope, inputs)]
        if node.op_type == "Loop":
            self._decides(node, [*inputs[:2], *results[:1]])
            results = results[1:]
        return results + [NONE] * len(node.output)

    def _node(self, node: NodeProto, inputs: list[Sources]) -> Sources:
        opsets, operator, sources = self.graph.opsets, find_operator(node), _union(inputs)
        name = f"{node.domain}.{node.op_type}".lstrip(".")
        attributes = attributes_of(node)
        for key in TYPE_ATTRIBUTES:
            if isinstance(code := attributes.get(key), int):
                self._check_type(f"the result of a {name}", code)
        is_function = functions.is_function(node, opsets)
        if operator is None:
            is_constant = sources.issubset(self.graph.defaults)
            if not is_function and is_constant and functions.can_evaluate(node, opsets):
                self._decides(node, inputs)
            elif not is_function:
                self._fault(f"the operator {name} is not supported")
            return sources
        schema = schema_of(node, opsets)
        for key in operator.unknown_among(attributes):
            if not (schema and is_function and key in schema.attributes):
                self._fault(f'the attribute "{key}" of {name} is not supported')
        self._decides(node, [each for place, each in enumerate(inputs) if place in operator.known])
        passed = [each for place, each in enumerate(inputs) if place not in operator.measured]
        return _union(passed)

    def _decides(self, node: NodeProto, inputs: Iterable[Sources]) -> None:
        for name in sorted(_union(inputs)):
            self.deciding.setdefault(name, describe(node))


def _union(sources: Iterable[Sources]) -> Sources:
    return NONE.union(*sources)
