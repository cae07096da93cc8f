"""Reads an ONNX file with the `onnx` package, and puts it in one normal form.

In that form the file's own functions are inlined, the opset is at least 7, and the initializers
and constants of the main graph are NumPy arrays beside it, so that no protobuf limit binds them.
"""

from __future__ import annotations

import contextlib
import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnx.version_converter
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper
from onnx.external_data_helper import ExternalDataInfo, uses_external_data
from onnx.numpy_helper import to_array

from uopd.library import UopdError

Array = NDArray[Any]
Arrays = Mapping[str, Array]
Sizes = Mapping[str, int]  # the size of each named dimension
Shape = tuple[int | str, ...]

LEAST_OPSET = 7  # earlier ones broadcast by attributes
FIRST_IR_WITH_DEFAULTS = 4  # before it, every initializer had to be listed as an input
PLACEHOLDERS = "", "?", "-1"  # what exporters write for an axis that has no name


@dataclass(frozen=True)
class Input:
    dtype: np.dtype[Any]
    shape: Shape

    def shape_at(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple(sizes[axis] if isinstance(axis, str) else axis for axis in self.shape)

    @property
    def axes(self) -> list[str | None]:
        return [axis if isinstance(axis, str) else None for axis in self.shape]


class Graph:
    """A model in normal form. `inputs` must be given, and `defaults` are weights that may be."""

    def __init__(self, path: Path) -> None:
        model = _upgraded(_load(path))
        for tensor in _tensors(model.graph):
            _find_external_data(tensor, path.parent)
        self.weights = _take_weights(model.graph)
        self.model = copy.deepcopy(model)  # a message keeps the memory of what is taken from it
        self.proto = self.model.graph
        self.opsets = {each.domain: each.version for each in self.model.opset_import}
        listed = [value.name for value in self.proto.input if value.name in self.weights]
        self.defaults = listed if self.model.ir_version >= FIRST_IR_WITH_DEFAULTS else []
        required = [value for value in self.proto.input if value.name not in self.weights]
        del self.proto.input[:]
        self.proto.input.extend(required)
        self.inputs = {value.name: _input(value) for value in required if is_array(value)}
        self.outputs = {value.name: declared_shape(value) for value in self.proto.output}
        self.readers = readers_in(self.proto)

    @property
    def dimensions(self) -> list[str]:
        axes = (axis for each in self.inputs.values() for axis in each.axes if axis is not None)
        return list(dict.fromkeys(axes))


# ---- Nodes ----


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def all_nodes(graph: GraphProto) -> Iterator[NodeProto]:
    for node in graph.node:
        yield node
        for subgraph in subgraphs(node):
            yield from all_nodes(subgraph)


def readers_in(graph: GraphProto) -> dict[str, list[tuple[NodeProto, int]]]:
    """Maps each value to the nodes that read it, each with the place that it has as an input."""
    readers = defaultdict(list)
    for node in all_nodes(graph):
        for place, name in enumerate(node.input):
            readers[name].append((node, place))
    return readers


def attributes_of(node: NodeProto) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return [plain(each) for each in value]
        if isinstance(value, TensorProto):
            return to_array(value)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    return {each.name: plain(helper.get_attribute_value(each)) for each in node.attribute}


def schema_of(node: NodeProto, opsets: Mapping[str, int]) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(node.op_type, opsets.get(node.domain, 1), node.domain)
    except onnx.defs.SchemaError:
        return None


def describe(node: NodeProto) -> str:
    return f'{node.op_type} "{node.name or next(iter(node.output), "")}"'


# ---- Inputs and outputs ----


def is_array(value: ValueInfoProto) -> bool:
    """Says whether a value is a tensor whose type and number of axes the file gives."""
    tensor = value.type.tensor_type
    return tensor.elem_type in helper.get_all_tensor_dtypes() and tensor.HasField("shape")


def declared_shape(value: ValueInfoProto) -> Shape:
    """An axis that is neither fixed nor named is named for its place."""
    shape: list[int | str] = []
    for place, axis in enumerate(value.type.tensor_type.shape.dim):
        if axis.HasField("dim_value") and axis.dim_value >= 0:
            shape.append(axis.dim_value)
        elif axis.dim_param in PLACEHOLDERS:
            shape.append(f"{value.name}.{place}")
        else:
            shape.append(axis.dim_param)
    return tuple(shape)


def _input(value: ValueInfoProto) -> Input:
    dtype = helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
    return Input(dtype, declared_shape(value))


# ---- The file ----


def _load(path: Path) -> ModelProto:
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError as error:
        raise UopdError(f"it is not an ONNX file, or is cut short: {error}") from error
    if not model.graph.output:
        raise UopdError("it is not an ONNX file, or its graph has no outputs")
    for each in (*model.opset_import, *all_nodes(model.graph)):
        if each.domain == "ai.onnx":
            each.domain = ""
    return model


def _upgraded(model: ModelProto) -> ModelProto:
    try:
        if model.functions:
            model = onnx.inliner.inline_local_functions(model, convert_version=False)
        if any(not each.domain and each.version < LEAST_OPSET for each in model.opset_import):
            # Where it has no way to convert a node, that node is taken as it is.
            with contextlib.suppress(RuntimeError, onnx.version_converter.ConvertError):
                model = onnx.version_converter.convert_version(model, LEAST_OPSET)
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise UopdError(f"its functions cannot be inlined: {error}") from error
    return model


def _tensors(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))
        for subgraph in subgraphs(node):
            yield from _tensors(subgraph)


def _find_external_data(tensor: TensorProto, folder: Path) -> None:
    """Reads a tensor's bytes into it. The `onnx` package would refuse a symbolic link, which is
    what each file is in a Hugging Face cache."""
    if not uses_external_data(tensor):
        return
    info = ExternalDataInfo(tensor)
    location = Path(info.location)
    if location.is_absolute() or ".." in location.parts or not (folder / location).is_file():
        raise UopdError(f'the data of "{tensor.name}" is in {location}, which is not beside it')
    with open(folder / location, "rb") as file:
        file.seek(info.offset or 0)
        tensor.raw_data = file.read(info.length)
    tensor.data_location = TensorProto.DEFAULT
    del tensor.external_data[:]


def _take_weights(graph: GraphProto) -> dict[str, Array]:
    """Removes the graph's initializers and constant tensors, and returns them by name."""
    weights = {tensor.name: _array(tensor) for tensor in graph.initializer}
    for sparse in graph.sparse_initializer:
        values, indices = _array(sparse.values), _array(sparse.indices)
        dense = weights[sparse.values.name] = np.zeros(sparse.dims, values.dtype)
        dense.flat[
            indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, dense.shape)
        ] = values
    others = []
    for node in graph.node:
        if node.op_type == "Constant" and [each.name for each in node.attribute] == ["value"]:
            weights[node.output[0]] = _array(node.attribute[0].t)
        else:
            others.append(node)
    del graph.node[:], graph.initializer[:], graph.sparse_initializer[:], graph.value_info[:]
    graph.node.extend(others)
    return weights


def _array(tensor: TensorProto) -> Array:
    try:
        return to_array(tensor)
    except (ValueError, TypeError, KeyError) as error:
        raise UopdError(f'the data of "{tensor.name}" is cut short or damaged: {error}') from error
