"""Takes ONNX's own backend tests through convert, save and load, and counts their outcomes.

A test counts if its inputs are tensors of supported types. Inputs that decide a shape are made
constants. A result that differs from the test's is wrong, unless ONNX Runtime's differs too.
"""

from __future__ import annotations

import argparse
import collections
import os
import re
import sys
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.case.test_case import TestCase
from onnx.backend.test.loader import load_model_tests
from onnx.numpy_helper import from_array, to_array
from tinygrad.helpers import Context

import uopd
from scripts import private_daemon
from uopd.onnx import convert
from uopd.onnx.graph import Array, Graph
from uopd.onnx.reference import Reference, RefusalError
from uopd.onnx.support import Support
from uopd.onnx.values import BFLOAT16, DTYPES, is_float

RIGHT, REFUSED, WRONG, DISPUTED = "right", "refused", "wrong", "differs as ONNX Runtime does"
LEAST_RIGHT = 0.88
# Two units in the last place, as ONNX's own runner allows for bfloat16. The tests' tolerance for
# float32 is about one such unit of float16.
NARROW_TOLERANCES = {BFLOAT16: 2.0**-6, np.dtype(np.float16): 2.0**-9}


def counted_cases() -> list[TestCase]:
    with warnings.catch_warnings(action="ignore"):  # some tests overflow on purpose
        cases = load_model_tests(kind="node")
    return [
        case
        for case in cases
        if case.model
        and all(v.type.tensor_type.elem_type in DTYPES for v in case.model.graph.input)
    ]


def _arrays(values: Sequence[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, onnx.TensorProto):
            yield to_array(value)
        else:
            yield np.asarray(value) if isinstance(value, np.generic | int | float) else value


def _write(case: TestCase, path: Path) -> tuple[dict[str, Array], dict[str, list[int]]]:
    """Saves a test's model, and returns the inputs that are left and their dimensions' sizes."""
    assert case.model and case.data_sets
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    names = [value.name for value in model.graph.input]
    inputs = dict(zip(names, _arrays(case.data_sets[0][0]), strict=True))
    onnx.save(model, path)
    for name in Support(Graph(path)).deciding:
        model.graph.initializer.append(from_array(inputs.pop(name), name))
        model.graph.input.remove(next(each for each in model.graph.input if each.name == name))
    onnx.save(model, path)
    sizes = {
        axis: [size]
        for name, port in Graph(path).inputs.items()
        for axis, size in zip(port.axes, inputs[name].shape, strict=False)
        if axis
    }
    return inputs, sizes


def _agrees(found: Array, right: Array, case: TestCase) -> bool:
    if right.dtype == BFLOAT16 and found.dtype == np.uint16:
        found = found.view(BFLOAT16)
    if (found.shape, found.dtype) != (right.shape, right.dtype):
        return False
    if not is_float(right.dtype):
        return np.array_equal(found, right)
    rtol = max(case.rtol, NARROW_TOLERANCES.get(right.dtype, 0))
    return np.allclose(found.astype(float), right.astype(float), rtol, case.atol, equal_nan=True)


def outcome(case: TestCase, folder: Path, socket: str) -> tuple[str, str]:
    """Runs a test on tinygrad's default device, and returns its outcome with the reason."""
    assert case.model and case.data_sets
    source, saved = folder / "model.onnx", folder / "model.json"
    try:
        inputs, sizes = _write(case, source)
        convert(source, sizes).save(saved)
        bits = {n: a.view(np.uint16) if a.dtype == BFLOAT16 else a for n, a in inputs.items()}
        results = uopd.load(saved, socket)(**bits)
    except uopd.UopdError as error:
        return REFUSED, " ".join(str(error).split())
    found = results if isinstance(results, dict) else {"out": results}
    for output, right in zip(case.model.graph.output, _arrays(case.data_sets[0][1]), strict=True):
        if not _agrees(found[output.name], right, case):
            try:
                theirs = Reference(Graph(source))(inputs)[output.name]
            except RefusalError:
                theirs = right
            return WRONG if _agrees(theirs, right, case) else DISPUTED, f'output "{output.name}"'
    return RIGHT, ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--match", default="", metavar="REGEX", help="only tests with such names")
    parser.add_argument("--part", default="1/1", metavar="K/N", help="every Nth, from the Kth")
    private_daemon.add_arguments(parser)
    options = parser.parse_args()
    first, stride = map(int, options.part.split("/"))
    cases = [case for case in counted_cases() if re.search(options.match, case.name)]
    counts: collections.Counter[str] = collections.Counter()
    with (
        tempfile.TemporaryDirectory() as folder,
        private_daemon.serve(options, Path(folder), dict(os.environ)) as socket,
        Context(DEV="UOPD"),
    ):
        os.environ["UOPD_SOCKET"] = socket
        for case in cases[first - 1 :: stride]:
            verdict, reason = outcome(case, Path(folder), socket)
            counts[verdict] += 1
            if verdict != RIGHT:
                print(f"{case.name}: {verdict}: {reason}", flush=True)
    total = max(counts.total(), 1)
    for verdict in RIGHT, DISPUTED, REFUSED, WRONG:
        print(f"{counts[verdict]:5} {counts[verdict] / total:6.1%}  {verdict}")
    sys.exit(bool(counts[WRONG]) or counts[RIGHT] < LEAST_RIGHT * total)


if __name__ == "__main__":
    main()
