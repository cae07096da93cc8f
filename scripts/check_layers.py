"""Fails on an include or an import that points up the layers, and on a cycle among modules.

A module is a Python file, or a C file with the header of its name. A layer is a folder or a module.
"""

from __future__ import annotations

import ast
import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

SHIM = Path("python-shim")
BACKEND = SHIM / "uopd" / "backend"


def stack(top: Path | str, names: str) -> list[Path]:
    return [Path(top, name) for name in names.split()]


# Lowest first. A module is in the deepest of these that holds it.
LAYERS = [
    *stack("protocol", "uopd base wire format client"),
    *stack("device", "kernel translate compile drivers"),
    *stack("daemon", "base verify worker store exec serve cli main"),
    *stack(BACKEND, "tinygrad/private tinygrad/forms settings disk workers runs"),
    *stack(
        BACKEND, "analysis ir emit schedules regions callers renderer compiler connection tinygrad"
    ),
    BACKEND / "__init__",
]
LAYERED = stack("", f"protocol device daemon {BACKEND}")


def layer_of(module: Path) -> Path | None:
    return next((each for each in (module, *module.parents) if each in LAYERS), None)


def included(root: Path, file: Path) -> Iterator[Path]:
    for name in re.findall(r'^\s*#\s*include "(.+)"', file.read_text(), re.MULTILINE):
        yield (file.parent / name if (file.parent / name).exists() else root / name).resolve()


def imported(root: Path, file: Path) -> Iterator[Path]:
    """Wherever the statement stands: one inside a function only hides a cycle."""
    for node in ast.walk(ast.parse(file.read_text(), file)):
        if isinstance(node, ast.Import):
            home, names = root / SHIM, [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            home = file.parents[node.level - 1] if node.level else root / SHIM
            names = [f"{node.module or ''}.{alias.name}" for alias in node.names]
        else:
            continue
        for path in (home.joinpath(*name.split(".")) for name in names):
            places = (path, path.parent) if isinstance(node, ast.ImportFrom) else (path,)
            files = [each for p in places for each in (p.with_suffix(".py"), p / "__init__.py")]
            yield from [each for each in files if each.exists()][:1]


def faults(root: Path) -> Iterator[str]:
    modules: graphlib.TopologicalSorter[Path] = graphlib.TopologicalSorter()
    sources = [file for top in LAYERED for file in (root / top).rglob("*.[ch]")]
    for file in sorted([*sources, *(root / SHIM).rglob("*.py")]):
        name = file.relative_to(root)
        user = name.with_suffix("")
        if not (upper := layer_of(user)) and set(LAYERED) & set(user.parents):
            yield f"{name}: it is in no layer; {Path(__file__).name} lists them"
        for other in sorted({*(imported if file.suffix == ".py" else included)(root, file)}):
            used = other.relative_to(root).with_suffix("")
            if upper and (lower := layer_of(used)) and LAYERS.index(lower) > LAYERS.index(upper):
                yield f"{name}: it uses {used}, but {lower} is above {upper}"
            elif used != user:
                modules.add(user, used)
    try:
        modules.prepare()
    except graphlib.CycleError as cycle:
        yield "a cycle: " + " -> ".join(map(str, reversed(cycle.args[1])))


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path(__file__).resolve().parent.parent)) or None)
