"""Captures a graph, at one set of sizes, as the step that is to be an entry."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import cast

from tinygrad.device import Buffer
from tinygrad.dtype import DType, dtypes
from tinygrad.tensor import Tensor

from uopd.backend.tinygrad.capture import Extent
from uopd.checks import Check
from uopd.document import Array, Step
from uopd.freezing import capture
from uopd.onnx.graph import Arrays, Graph
from uopd.onnx.guards import Guard
from uopd.onnx.interpreter import Interpreter
from uopd.onnx.values import Constants, Value, shape_of, tensor_of, tinygrad_dtype


class Tracer:
    """Makes the steps of one model, which share one copy of its weights."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.constants = graph, Constants()
        self.weights = {name: self.constants.weight(w) for name, w in graph.weights.items()}

    def step(self, examples: Arrays, positions: Mapping[str, int]) -> Step:
        """`positions` has the inputs that index a padded axis, with its size. These may not count
        from its end, which would be that of the padding."""
        function = _Function(self, examples, positions)
        ports = {name: (tinygrad_dtype(a.dtype), a.shape) for name, a in examples.items()}
        # `capture` takes no array without elements, so one that nothing reads has that place.
        tensors = {
            name: Tensor(a.tobytes(), dtype=ports[name][0]).reshape(a.shape) if a.size else [0]
            for name, a in examples.items()
        }
        step = capture(function.run, tensors)
        nowhere = Extent(Buffer(step.device, 1, dtypes.uint8), 0, 0, step.device)
        outputs = {
            name: step.outputs.get(f"output {name}") or Array(nowhere, dtype, shape)
            for name, (dtype, shape) in function.outputs.items()
        }
        checks = [make(step.outputs[key].extent) for key, make in function.guards.items()]
        owners = {array.extent.owner for array in step.outputs.values()}
        private = owners - {array.extent.owner for array in outputs.values()} - step.stored
        return replace(
            step,
            inputs=ports,
            outputs=outputs,
            checks=checks,
            scratch=step.scratch | {owner for owner in private if isinstance(owner, Buffer)},
        )


class _Function:
    """The graph as a function to capture. That returns the indices that need a guard too, so that
    they are stored, and leaves out the outputs that have no elements."""

    def __init__(self, tracer: Tracer, examples: Arrays, positions: Mapping[str, int]) -> None:
        self.tracer = tracer
        self.positions = {name: rows for name, rows in positions.items() if examples[name].size}
        self.empty = {n: tracer.constants.known(a) for n, a in examples.items() if not a.size}
        self.outputs: dict[str, tuple[DType, tuple[int, ...]]] = {}
        self.guards: dict[str, Callable[[Extent], Check]] = {}  # for each further result

    def run(self, /, **inputs: Tensor) -> dict[str, Tensor]:
        graph = self.tracer.graph
        values: dict[str, Value] = {**self.tracer.weights, **inputs, **self.empty}
        interpreter = Interpreter(self.tracer.constants, graph.opsets, ChainMap(values))
        results = {}
        for output, value in zip(graph.proto.output, interpreter.run(graph.proto), strict=True):
            tensor = cast(Tensor, tensor_of(value))
            self.outputs[output.name] = tensor.dtype, shape_of(tensor)
            if tensor.numel():
                results[f"output {output.name}"] = tensor
        guards = [
            Guard(inputs[name].cast(dtypes.int64), 0, n) for name, n in self.positions.items()
        ]
        guards += interpreter.guards
        distinct = {(each.indices.uop, each.least, each.rows): each for each in guards}
        for number, guard in enumerate(distinct.values()):
            results[f"guard {number}"] = guard.indices
            self.guards[f"guard {number}"] = partial(guard.check, _source_of(guard, inputs))
        return results or {"nothing": Tensor.zeros(1)}


def _source_of(guard: Guard, inputs: Mapping[str, Tensor]) -> str:
    """Names the input that holds the indices, or those from which they are computed."""
    graph = guard.indices.uop.toposort()
    names = [name for name, tensor in inputs.items() if tensor.uop.base in graph]
    if len(names) == 1 and guard.indices.uop.base is inputs[names[0]].uop.base:
        return names[0]
    return "_".join(["index_from", *names]) if names else "index"
