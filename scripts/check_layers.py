"""Fails on a C include that points up the layers, or on a cycle among modules.

A module is a source file with the header of its name, and a layer is a folder. import-linter does
the same for Python, from pyproject.toml.
"""

from __future__ import annotations

import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# Lowest first. A file is in the deepest of these folders that holds it.
LAYERS = """
    protocol protocol/base protocol/wire protocol/format protocol/client
    device/kernel device/translate device/compile device/drivers
    daemon
""".split()  # noqa: SIM905


def layer_of(path: Path) -> int | None:
    return next((LAYERS.index(str(each)) for each in path.parents if str(each) in LAYERS), None)


def includes(root: Path) -> Iterator[tuple[Path, Path]]:
    """Each file and a header of the project's that it includes, from the root."""
    for top in sorted({Path(layer).parts[0] for layer in LAYERS}):
        for file in sorted((root / top).rglob("*.[ch]")):
            for name in re.findall(r'^\s*#\s*include "(.+)"', file.read_text(), re.MULTILINE):
                beside = file.parent / name
                header = beside if beside.exists() else root / name
                yield file.relative_to(root), header.resolve().relative_to(root.resolve())


def faults(root: Path) -> Iterator[str]:
    modules: graphlib.TopologicalSorter[Path] = graphlib.TopologicalSorter()
    for file, header in includes(root):
        lower, upper = layer_of(header), layer_of(file)
        if lower is None or upper is None:
            yield f"{file}: it or {header} is in no layer; {Path(__file__).name} lists them"
        elif lower > upper:
            yield f"{file}: includes {header}, but {LAYERS[lower]} is above {LAYERS[upper]}"
        elif file.with_suffix("") != header.with_suffix(""):
            modules.add(file.with_suffix(""), header.with_suffix(""))
    try:
        modules.prepare()
    except graphlib.CycleError as cycle:
        yield "a cycle of includes: " + " -> ".join(map(str, reversed(cycle.args[1])))


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path(__file__).resolve().parent.parent)) or None)
