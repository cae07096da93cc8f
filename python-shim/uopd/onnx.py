"""Turns an ONNX file into a saved model, with an entry for each size of its named dimensions.

    python -m uopd.onnx model.onnx model.json --dim sequence_length=16,32,64 --pad

tinygrad's ONNX reader runs the graph, so the operators are those that it has.
"""

from __future__ import annotations

import argparse
import itertools
import math
import os
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tinygrad import Tensor
from tinygrad.helpers import DEV, Context
from tinygrad.nn.onnx import OnnxPBParser, OnnxRunner

from uopd.document import Step
from uopd.freezing import Live, capture
from uopd.library import UopdError

MAX_ENTRIES = 1024
Sizes = Mapping[str, int]
Dimensions = Sequence[int | str | None]


class Graph:
    """An ONNX graph, whose weights all its entries share."""

    def __init__(self, path: Path) -> None:
        graph = OnnxPBParser(path, load_external_data=True).parse()["graph"]
        self.runner = OnnxRunner._from_subgraph(graph)
        self.constants = dict(self.runner.graph_values)
        self.outputs: dict[str, Dimensions] = {
            output["name"]: getattr(output.get("parsed_type"), "shape", ())
            for output in graph["output"]
        }
        self.inputs: dict[str, Dimensions] = {}
        for name, value in self.runner.graph_inputs.items():
            if value is None or value.is_sequence:
                raise UopdError(f'input "{name}" is not a tensor')
            # An extent that is neither fixed nor named is named for its place.
            shape = [d if d and d != -1 else f"{name}.{i}" for i, d in enumerate(value.shape)]
            self.runner.graph_inputs[name] = replace(value, shape=tuple(shape))
            self.inputs[name] = shape

    @property
    def dimensions(self) -> list[str]:
        return list({d: 0 for shape in self.inputs.values() for d in shape if isinstance(d, str)})

    def step(self, sizes: Sizes) -> Step:
        runner = self.runner
        runner.variable_dims, runner._python_const_cache = {}, {}  # both are of one set of sizes

        def run(**inputs: Tensor) -> dict[str, Tensor]:
            try:
                return dict(runner(inputs))
            finally:
                runner.graph_values = dict(self.constants)

        examples = {
            name: Tensor.ones(*(sizes.get(d, d) for d in value.shape), dtype=value.dtype)
            for name, value in runner.graph_inputs.items()
        }
        axes = {
            name: [d if isinstance(d, str) else None for d in shape]
            for name, shape in self.inputs.items()
        }
        return replace(capture(run, examples), input_axes=axes)

    def output_axes(self, steps: Sequence[tuple[Sizes, Step]]) -> dict[str, list[str | None]]:
        """An output's axis is the dimension that it is declared as. If it is declared as neither
        that nor a number, it is the only one whose sizes it follows."""

        def dimension(name: str, axis: int) -> str | None:
            declared = dict(enumerate(self.outputs[name])).get(axis)
            followed = [
                d
                for d in self.dimensions
                if all(step.outputs[name].shape[axis:][:1] == (sizes[d],) for sizes, step in steps)
            ]
            if isinstance(declared, str) and declared in followed:
                return declared
            varying = [d for d in followed if len({sizes[d] for sizes, _ in steps}) > 1]
            return varying[0] if len(varying) == 1 else None

        return {
            name: [dimension(name, axis) for axis in range(len(output.shape))]
            for name, output in steps[0][1].outputs.items()
        }


def _note(text: str) -> None:
    print("".join(c if c.isprintable() else "?" for c in text), file=sys.stderr, flush=True)


def _all_sizes(graph: Graph, wanted: Mapping[str, Sequence[int]]) -> list[Sizes]:
    for name in wanted:
        if name not in graph.dimensions:
            known = ", ".join(graph.dimensions) or "none"
            raise UopdError(f'no input has a dimension "{name}"; they have {known}')
    for name in graph.dimensions:
        if name not in wanted:
            _note(f"{name} is taken to be 1; `--dim {name}=...` gives it other sizes")
    choices = [wanted.get(name, [1]) for name in graph.dimensions]
    if (count := math.prod(map(len, choices))) > MAX_ENTRIES:
        raise UopdError(f"these sizes make {count} entries, but the limit is {MAX_ENTRIES}")
    return [dict(zip(graph.dimensions, each, strict=True)) for each in itertools.product(*choices)]


def _entry_name(sizes: Sizes) -> str:
    return ",".join(f"{name}={size}" for name, size in sizes.items()) or "main"


def convert(path: Path, wanted: Mapping[str, Sequence[int]], pad: bool = False) -> Live:
    """The model in an ONNX file, with an entry for each combination of the `wanted` sizes."""
    graph, steps = Graph(path), []
    all_sizes = _all_sizes(graph, wanted)
    for number, sizes in enumerate(all_sizes, 1):
        start = time.monotonic()
        steps.append((sizes, graph.step(sizes)))
        seconds = time.monotonic() - start
        _note(f"[{number}/{len(all_sizes)}] {_entry_name(sizes)}: {seconds:.1f} s")
    axes = graph.output_axes(steps)
    return Live({_entry_name(s): replace(step, output_axes=axes) for s, step in steps}, pad=pad)


def _dimension(text: str) -> tuple[str, list[int]]:
    name, _, listed = text.rpartition("=")
    sizes = listed.split(",")
    if not name or not all(size.strip().isdecimal() and int(size) for size in sizes):
        raise argparse.ArgumentTypeError(
            f"expected NAME=16,32,64 with sizes from 1, found {text!r}"
        )
    return name, sorted(set(map(int, sizes)))


def _parse(arguments: Sequence[str] | None) -> Any:
    parser = argparse.ArgumentParser("python -m uopd.onnx", description=__doc__.splitlines()[0])
    parser.add_argument("source", type=Path, metavar="MODEL.onnx")
    parser.add_argument("target", type=Path, metavar="MODEL.json")
    parser.add_argument(
        "--dim",
        type=_dimension,
        action="append",
        default=[],
        metavar="NAME=16,32,64",
        help="make an entry for each of these sizes of a named dimension",
    )
    parser.add_argument(
        "--pad",
        action="store_true",
        help="fill other sizes with zeros up to the next, and cut the outputs back",
    )
    options = parser.parse_args(arguments)
    if len(dict(options.dim)) != len(options.dim):
        parser.error("a dimension is given twice")
    if not options.source.is_file():
        parser.error(f"there is no file {options.source}")
    if options.target.exists() and options.target.samefile(options.source):
        parser.error("the saved model would replace the ONNX file")
    if options.target.suffix == ".safetensors" or not os.access(options.target.parent, os.W_OK):
        parser.error(f"cannot save a model as {options.target}; name a .json in a writable folder")
    return options


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parse(arguments)
    try:
        with Context(DEV=DEV.value if DEV.device == "UOPD" else "UOPD"):
            convert(options.source, dict(options.dim), options.pad).save(options.target)
    except (RuntimeError, ValueError, LookupError, EOFError, AssertionError, OSError) as error:
        plain = isinstance(error, UopdError)
        cause = error if plain else f"tinygrad cannot read or run it: {error!r}"
        _note(f"uopd.onnx: error: {options.source}: {cause}")
        sys.exit(1)
    _note(f"saved {options.target}")


if __name__ == "__main__":
    main()
