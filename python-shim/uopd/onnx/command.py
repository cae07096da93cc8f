"""Turns an ONNX file into a saved model, with an entry for each size of its named dimensions."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from tinygrad.helpers import DEV, Context

from uopd.library import UopdError
from uopd.onnx.conversion import convert
from uopd.progress import printable
from uopd.together import MOST_ROWS


def _note(text: str) -> None:
    print(printable(text.replace("\n", "?")), file=sys.stderr, flush=True)


def _dimension(text: str) -> tuple[str, list[int]]:
    name, _, listed = text.rpartition("=")
    sizes = listed.split(",")
    if not name or not all(size.strip().isdecimal() for size in sizes):
        raise argparse.ArgumentTypeError(f"expected NAME=16,32,64, found {text!r}")
    return name, sorted(set(map(int, sizes)))


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m uopd.onnx", description=__doc__)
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
    parser.add_argument(
        "--together",
        type=int,
        metavar="N",
        help="let up to so many callers of the resident model run as one",
    )
    options = parser.parse_args(arguments)
    if options.together is not None and not 2 <= options.together <= MOST_ROWS:
        parser.error(f"--together takes 2 to {MOST_ROWS}")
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
            model = convert(options.source, dict(options.dim), options.pad, _note)
            if options.together:
                _note(f"mapping it over up to {options.together} callers")
                model.together(options.together)
            model.save(options.target)
    except (RuntimeError, OSError, ValueError, LookupError, TypeError) as error:
        is_plain = isinstance(error, UopdError | OSError)
        cause = error if is_plain else f"it is not a sound ONNX file: {error!r}"
        for line in f"uopd.onnx: error: {options.source}: {cause}".split("\n"):
            _note(line)
        sys.exit(1)
    _note(f"saved {options.target}")
