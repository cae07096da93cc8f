"""Seeded inputs that a model can take, with the reference's results for them.

How the graph uses an input says what it may hold: ids stay within their table, a mask is ones and
then zeros, and what goes under a root is positive. If the reference still refuses, they are made
plainer until it does not.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx.shape_inference
from onnx import NodeProto, helper

from uopd.onnx.graph import Array, Arrays, Graph, Input, Shape, Sizes, attributes_of, declared_shape
from uopd.onnx.reference import Reference, RefusalError
from uopd.onnx.values import is_float

Use = tuple[NodeProto, int]  # a node, and the place of one of its inputs

# These pass on the values of their first input, as Concat does of each.
MOVES = {"Cast", "Expand", "Flatten", "Gather", "GatherND", "Identity", "Reshape", "Slice", "Split"}
MOVES |= {"Squeeze", "Tile", "Transpose", "Unsqueeze"}
SCATTERS = {"Scatter", "ScatterElements", "ScatterND"}
# The place of an input that counts along an axis of the first, and the attribute that names that
# axis, with its default.
LOOKUPS = {
    **dict.fromkeys(["Gather", "GatherElements", "GatherND", *SCATTERS], (1, "axis", 0)),
    **dict.fromkeys(["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"], (1, "", 1)),
    **dict.fromkeys(["GRU", "LSTM", "RNN"], (4, "layout", 0)),
    "ReverseSequence": (1, "time_axis", 0),
}
TESTS = {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
RANKINGS = {"ArgMax", "GlobalMaxPool", "MaxPool", "ReduceMax", "TopK"}
NEED_POSITIVE = {("Sqrt", 0), ("Log", 0), ("Pow", 0), ("Div", 1), ("Mod", 1)}
LARGEST_COUNT = 9


class Style(enum.Enum):
    """Each gives floats a range, so that a maximum or a scale that takes in padding will show."""

    NORMAL = None
    NEGATIVE = -4.0, -1.0
    SMALL = 0.01, 0.1
    UNIFORM = 0.1, 0.9  # and all of an input's integers are alike


@dataclass(frozen=True)
class Sample:
    inputs: Arrays
    outputs: Arrays


@dataclass(frozen=True)
class Role:
    tables: Sequence[int | str] = ()  # the number of rows of each that it indexes
    is_distinct: bool = False
    is_mask: bool = False
    is_positive: bool = False
    is_ranked: bool = False


class Sampler:
    def __init__(self, graph: Graph, reference: Reference) -> None:
        self.graph, self.reference = graph, reference
        shapes = _inferred_shapes(graph)
        self.roles = {name: _role(graph, name, shapes) for name in graph.inputs}

    def sample(
        self, sizes: Sizes, style: Style = Style.NORMAL, seed: int = 0, given: Sequence[str] = ()
    ) -> Sample:
        """Raises RefusalError if the model cannot take these sizes. `given` names the inputs with
        defaults that are to get other values."""
        try:
            sample = self._valid(sizes, style, seed, given)
        except RefusalError:
            if style is Style.UNIFORM:
                raise
            return self._valid(sizes, Style.UNIFORM, seed, given)
        if any(is_float(a.dtype) and np.isnan(a).any() for a in sample.outputs.values()):
            return self._valid(sizes, Style.UNIFORM, seed, given)
        return sample

    def positions(self, sizes: Sizes) -> dict[str, int]:
        """Maps each input that holds positions along a dimension to the size of that."""
        return {
            name: sizes[table]
            for name, role in self.roles.items()
            for table in role.tables
            if isinstance(table, str)
        }

    def _valid(self, sizes: Sizes, style: Style, seed: int, given: Sequence[str]) -> Sample:
        random = np.random.default_rng([seed, list(Style).index(style)])
        inputs = {
            name: np.asarray(_draw(port, self.roles[name], sizes, style, random)).astype(port.dtype)
            for name, port in self.graph.inputs.items()
        }
        for name in given:
            weight = self.graph.weights[name]
            factors = random.uniform(0.5, 1, weight.shape) if is_float(weight.dtype) else 1
            inputs[name] = np.asarray(weight * factors).astype(weight.dtype)
        try:
            return Sample(inputs, self.reference(inputs))
        except RefusalError:
            zeros = {n: np.zeros_like(a) for n, a in inputs.items() if a.dtype.kind in "iu"}
            if style is not Style.UNIFORM or not zeros:
                raise
            return Sample(inputs | zeros, self.reference(inputs | zeros))


def _draw(
    port: Input, role: Role, sizes: Sizes, style: Style, random: np.random.Generator
) -> Array:
    shape = port.shape_at(sizes)
    rows = min((sizes[t] if isinstance(t, str) else t for t in role.tables), default=0)
    if rows and (style is not Style.UNIFORM or role.is_distinct):
        first = 1 if rows > 2 and not role.is_distinct else 0  # an id of 0 often marks padding
        return np.resize(first + random.permutation(rows - first), shape)
    if is_float(port.dtype) and not (rows or role.is_mask):
        if style is Style.NORMAL and not role.is_positive:
            return np.asarray(random.standard_normal(shape))
        low, high = Style.UNIFORM.value if role.is_positive else style.value
        return np.asarray(random.uniform(low, high, shape))
    if style is Style.UNIFORM:
        return np.ones(shape)
    if role.is_ranked and port.dtype.kind == "i" and style is Style.NEGATIVE:
        return np.asarray(random.integers(-LARGEST_COUNT, 0, shape))
    if not role.is_mask and port.dtype.kind in "iu" and port.dtype.itemsize < 4:
        limits = np.iinfo(port.dtype)
        return np.asarray(random.integers(1 if role.is_positive else limits.min, limits.max, shape))
    if not shape and port.dtype.kind == "b":
        return np.array(style is Style.NORMAL)
    if (
        shape
        and (role.is_mask or port.dtype.kind == "b" or len(shape) > 1)
        and not role.is_positive
    ):
        lengths = random.integers(1, max(shape[-1], 1), (*shape[:-1], 1), endpoint=True)
        return np.arange(shape[-1]) < (lengths if style is Style.NORMAL else lengths + shape[-1])
    # It may be a length, which must not pass the extent of what it measures.
    extents = [size for name, size in sizes.items() if name not in port.shape]
    most = min([LARGEST_COUNT, *([size for size in extents if size > 1] or extents)])
    return np.asarray(random.integers(1, max(most, 1), shape, endpoint=True))


# ---- What an input is for ----


def _uses(graph: Graph, name: str) -> Iterator[Use]:
    """Yields the nodes that read an input's values, wherever those have been moved to."""
    pending, seen = [name], {name}
    while pending:
        for node, place in graph.readers.get(pending.pop(), ()):
            if node.op_type == "Concat" or (
                node.op_type in MOVES and not place and not _tests(node)
            ):
                pending += [output for output in node.output if output not in seen]
                seen.update(node.output)
            elif node.op_type not in ("Shape", "Size"):
                yield node, place


def _tests(node: NodeProto) -> bool:
    if node.op_type == "Cast":
        return bool(attributes_of(node)["to"] == onnx.TensorProto.BOOL)
    return node.op_type in TESTS


def _role(graph: Graph, name: str, shapes: dict[str, Shape]) -> Role:
    uses = list(_uses(graph, name))
    lookups = [node for node, place in uses if LOOKUPS.get(node.op_type, [None])[0] == place]
    tables = [rows for node in lookups for rows in _indexed_axes(node, shapes)]

    def marks_mask(node: NodeProto, place: int) -> bool:
        if node.op_type != "Sub":
            return _tests(node)
        other = graph.weights.get(node.input[1 - place])
        return other is not None and other.size == 1 and other.item() == 1

    def needs_positive(node: NodeProto, place: int) -> bool:
        exponent = graph.weights.get(node.input[1]) if node.op_type == "Pow" else None
        is_whole_power = exponent is not None and not (exponent % 1).any()
        return (node.op_type, place) in NEED_POSITIVE and not is_whole_power

    others = [node for node, place in uses if not marks_mask(node, place)]
    weighs = all(node.op_type in ("Mul", "ReduceSum", "CumSum") for node in others)
    return Role(
        [rows for rows in tables if isinstance(rows, int) or rows in graph.dimensions],
        is_distinct=any(node.op_type in SCATTERS for node in lookups),
        is_mask=weighs and len(others) < len(uses),
        is_ranked=any(node.op_type in RANKINGS for node, _ in uses),
        is_positive=any(needs_positive(*use) for use in uses),
    )


def _indexed_axes(node: NodeProto, shapes: dict[str, Shape]) -> Shape:
    table, attributes = shapes.get(node.input[0], ()), attributes_of(node)
    if not node.op_type.endswith("ND"):
        _, key, default = LOOKUPS[node.op_type]
        return table[attributes.get(key, default) :][:1]
    depth = shapes.get(node.input[1], ())[-1:]
    count = depth[0] if depth and isinstance(depth[0], int) else 1
    return table[attributes.get("batch_dims", 0) :][:count]


def _inferred_shapes(graph: Graph) -> dict[str, Shape]:
    model = onnx.ModelProto()
    model.CopyFrom(graph.model)
    for name, weight in graph.weights.items():
        code = helper.np_dtype_to_tensor_dtype(weight.dtype)
        model.graph.input.append(helper.make_tensor_value_info(name, code, weight.shape))
    try:
        inferred = onnx.shape_inference.infer_shapes(model).graph
    except onnx.shape_inference.InferenceError:  # the reference will say what is wrong
        inferred = model.graph
    return {value.name: declared_shape(value) for value in (*inferred.input, *inferred.value_info)}
