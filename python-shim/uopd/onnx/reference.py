"""Runs a graph on a reference runtime: ONNX Runtime, or the `onnx` package's own evaluator for a
file that it cannot run."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator

import numpy as np
import onnxruntime
from onnx import ModelProto, TensorProto, helper
from onnx.numpy_helper import from_array
from onnx.reference import ReferenceEvaluator
from tinygrad.helpers import ALLOW_TF32

from uopd.library import UopdError
from uopd.onnx.graph import Array, Arrays, Graph, all_nodes, attributes_of, schema_of, subgraphs
from uopd.onnx.values import BFLOAT16, is_float

Run = Callable[[dict[str, Array]], list[Array]]

LARGEST_SETTING = 8  # elements; a smaller weight may be a scale, an exponent or a shape
RELEASED_OPSET, RELEASED_IR = 21, 10  # what every supported ONNX Runtime loads
SHAKES = 6
ONNX_RUNTIME, EVALUATOR = "ONNX Runtime", "ONNX's reference evaluator"
# The places of the first operand's zero point, of the weights, and of their zero point.
INTEGER_PRODUCTS = {
    "MatMulInteger": [2, 1, 3],
    "QLinearMatMul": [2, 3, 5],
    "QLinearConv": [2, 3, 5],
}

# By what fraction values are shaken, for the coarsest type in a model. It is some 16 units in the
# last place of the wide types, where long sums differ by their order, and 2 of the narrow ones.
ROUNDING = {
    TensorProto.DOUBLE: 2.0**-48,
    TensorProto.FLOAT: 2.0**-19,
    TensorProto.FLOAT16: 2.0**-10,
    TensorProto.BFLOAT16: 2.0**-7,
}


class RefusalError(UopdError):
    """The reference runtime does not take a model, or some inputs."""


class Reference:
    """Weights are fed to it as inputs are, so they are not copied, and can be shaken."""

    def __init__(self, graph: Graph, name: str = ONNX_RUNTIME) -> None:
        self.name, self.outputs = name, [output.name for output in graph.proto.output]
        used = {*graph.readers, *graph.defaults, *graph.outputs}
        weights = {key: weight for key, weight in graph.weights.items() if key in used}
        model = _plain_model(graph)
        fixed = {key: weight for key, weight in weights.items() if key not in graph.defaults}
        weights |= _make_weights_unsigned(model, fixed)
        self.weights = {
            key: weight
            for key, weight in weights.items()
            if key in graph.defaults or weight.size > LARGEST_SETTING
            if weight.dtype != BFLOAT16 or name == EVALUATOR
        }
        _declare_weights(model, weights, self.weights)
        self.rounding = _coarsest_rounding(graph)
        try:
            self._run = RUNTIMES[name](graph, model)
        except Exception as error:  # their errors have no base in common
            raise RefusalError(f"{name} cannot load it: {_cause(error)}") from error

    def __call__(self, inputs: Arrays) -> dict[str, Array]:
        try:
            results = self._run({**self.weights, **inputs})
        except Exception as error:
            raise RefusalError(f"{self.name} says: {_cause(error)}") from error
        return dict(zip(self.outputs, results, strict=True))

    def shaken(self, inputs: Arrays) -> Iterator[dict[str, Array]]:
        """Yields results for inputs and weights that are each off by a rounding error."""
        random = np.random.default_rng(0)

        def shake(array: Array) -> Array:
            if not is_float(array.dtype):
                return array
            factors = 1 + self.rounding * (2.0 * random.integers(0, 2, array.shape, np.int8) - 1)
            is_whole = array == np.round(array)  # as a mask or an id is, which is exact
            return np.asarray(array if is_whole.all() else array * factors).astype(array.dtype)

        for _ in range(SHAKES):
            with np.errstate(all="ignore"):
                arrays = {name: shake(array) for name, array in {**self.weights, **inputs}.items()}
            with contextlib.suppress(RefusalError):
                yield self(arrays)


def _cause(error: Exception) -> str:
    """Leaves out the place in ONNX Runtime's source, and the condition that was false there."""
    text = str(error).rpartition("Status Message:")[2].rpartition("was false.")
    return " ".join((text[2].strip() or text[0]).split())


def _coarsest_rounding(graph: Graph) -> float:
    dtypes = [port.dtype for port in graph.inputs.values()]
    dtypes += [weight.dtype for weight in graph.weights.values()]
    codes = set(map(helper.np_dtype_to_tensor_dtype, dtypes))
    codes |= {attributes_of(n)["to"] for n in all_nodes(graph.proto) if n.op_type == "Cast"}
    if ALLOW_TF32:
        codes.add(TensorProto.FLOAT16)
    return max(
        (ROUNDING[code] for code in codes & set(ROUNDING)), default=ROUNDING[TensorProto.FLOAT]
    )


def _plain_model(graph: Graph) -> ModelProto:
    """Returns the model without the claims about shapes that exporters get wrong, and in the
    earliest opset that means the same."""
    model = ModelProto()
    model.CopyFrom(graph.model)
    model.ir_version = RELEASED_IR
    del model.functions[:]
    for value in model.graph.input:
        for axis in value.type.tensor_type.shape.dim:
            if not axis.HasField("dim_value") or axis.dim_value < 0:
                axis.Clear()
    for value in model.graph.output:
        value.ClearField("type")
    for inner in (each for node in all_nodes(model.graph) for each in subgraphs(node)):
        del inner.value_info[:]
    schemas = [schema_of(node, graph.opsets) for node in all_nodes(model.graph) if not node.domain]
    needed = max([RELEASED_OPSET, *(schema.since_version for schema in schemas if schema)])
    for opset in model.opset_import:
        if not opset.domain:
            opset.version = min(opset.version, needed)
    return model


def _make_weights_unsigned(model: ModelProto, weights: Arrays) -> Arrays:
    """On x86 without VNNI, ONNX Runtime's products of uint8 by int8 saturate. This points those at
    new weights and zero points, which are 128 greater and unsigned, and returns them."""
    nodes = list(all_nodes(model.graph))
    unsigned = {name for name, weight in weights.items() if weight.dtype == np.uint8}
    unsigned |= {out for n in nodes if n.op_type == "DynamicQuantizeLinear" for out in n.output}
    signed = {name for name, weight in weights.items() if weight.dtype == np.int8}
    added = {}
    for node in nodes:
        zero, *places = INTEGER_PRODUCTS.get(node.op_type, [0])
        if not places or len(node.input) <= max(places) or node.input[zero] not in unsigned:
            continue
        if signed.issuperset(node.input[place] for place in places):
            for place in places:
                weight = weights[node.input[place]]
                node.input[place] += " + 128"
                added[node.input[place]] = np.asarray(weight.astype(np.int16) + 128, np.uint8)
    return added


def _declare_weights(model: ModelProto, weights: Arrays, fed: Arrays) -> None:
    for name, weight in weights.items():
        if name in fed:
            code = helper.np_dtype_to_tensor_dtype(weight.dtype)
            model.graph.input.append(helper.make_tensor_value_info(name, code, weight.shape))
        else:
            model.graph.initializer.append(from_array(weight, name))


def _in_onnx_runtime(graph: Graph, model: ModelProto) -> Run:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.enable_mem_reuse = False  # which would trust that two sizes of one name are equal
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    providers = ["CPUExecutionProvider"]
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers)
    if any("bfloat16" in port.type for port in (*session.get_inputs(), *session.get_outputs())):
        raise TypeError("ONNX Runtime takes no NumPy array of bfloat16")
    quietly = onnxruntime.RunOptions()
    quietly.log_severity_level = 4
    return lambda feeds: list(session.run(None, feeds, quietly))


def _in_evaluator(graph: Graph, model: ModelProto) -> Run:
    """NumPy promotes some of its results, so they are given the types that the file declares."""
    evaluator = ReferenceEvaluator(model)
    codes = [output.type.tensor_type.elem_type for output in graph.proto.output]
    dtypes = [helper.tensor_dtype_to_np_dtype(code) if code else None for code in codes]

    def run(feeds: dict[str, Array]) -> list[Array]:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            return list(map(np.asarray, evaluator.run(None, feeds), dtypes))

    return run


RUNTIMES = {ONNX_RUNTIME: _in_onnx_runtime, EVALUATOR: _in_evaluator}  # the first is preferred
