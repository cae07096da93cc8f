"""Runs nodes by ONNX's own definitions: as functions of other operators, or with NumPy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx.inliner
from onnx import ModelProto, NodeProto, ValueInfoProto, helper
from onnx.reference import ReferenceEvaluator

from uopd.onnx.graph import Array, schema_of


def _repeatable_schema(node: NodeProto, opsets: Mapping[str, int]) -> Any:
    """Returns None for an operator that ONNX does not define, or that draws random numbers."""
    schema = schema_of(node, opsets)
    return None if schema is None or "seed" in schema.attributes else schema


def is_function(node: NodeProto, opsets: Mapping[str, int]) -> bool:
    schema = _repeatable_schema(node, opsets)
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)


def can_evaluate(node: NodeProto, opsets: Mapping[str, int]) -> bool:
    """Says whether NumPy can stand in for a node whose inputs are known. It makes no sequences."""
    if (schema := _repeatable_schema(node, opsets)) is None:
        return False
    return all(any(kind.startswith("tensor") for kind in out.types) for out in schema.outputs)


def expand(
    node: NodeProto, opsets: Mapping[str, int], inputs: Sequence[ValueInfoProto]
) -> ModelProto:
    """Returns a model that has the node's inputs and outputs, and its function's body."""
    call, schema = NodeProto(), schema_of(node, opsets)
    call.CopyFrom(node)
    given = {attribute.name for attribute in node.attribute}
    for name, attribute in schema.attributes.items() if schema else ():
        if name not in given and attribute.default_value.name:
            call.attribute.append(attribute.default_value)
    model = _model_of(call, opsets, inputs)
    function = [(node.domain, node.op_type)]
    model = onnx.inliner.inline_selected_functions(model, function, inline_schema_functions=True)
    if list(model.graph.node) == [call]:
        raise NotImplementedError("ONNX gives no function for it in this opset, with these types")
    return model


def evaluate(node: NodeProto, opsets: Mapping[str, int], arrays: Mapping[str, Array]) -> list[Any]:
    """Returns an array for each of the node's outputs, or None for one that has no name."""
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
        for name, a in arrays.items()
    ]
    evaluator = ReferenceEvaluator(_model_of(node, opsets, inputs))
    with np.errstate(all="ignore"):
        results = iter(evaluator.run(None, dict(arrays)))
    return [np.asarray(next(results)) if name else None for name in node.output]


def _model_of(
    node: NodeProto, opsets: Mapping[str, int], inputs: Sequence[ValueInfoProto]
) -> ModelProto:
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    graph = helper.make_graph([node], node.op_type, inputs, outputs)
    return helper.make_model(graph, opset_imports=imports)
