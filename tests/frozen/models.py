"""Small saved models with weights, written without tinygrad."""

from __future__ import annotations

import json
import struct
from collections.abc import Callable
from pathlib import Path

WIDTH = 4


def multiply_add(count: int) -> list[str]:
    """out[i] = in[i] * factor[0] + term[i]. It faults on an input that is negative."""
    return f"""
        %0 = buffer i32 {count}
        %1 = buffer i32 {count}
        %2 = buffer i32 1
        %3 = buffer i32 {count}
        %4 = const i32 {count}
        %5 = block i32 %4 0
        %6 = load i32 %1 %5
        %7 = const i32 31
        %8 = shr i32 %6 %7
        %9 = load i32 %2 %8
        %10 = mul i32 %6 %9
        %11 = load i32 %3 %5
        %12 = add i32 %10 %11
        store %0 %5 %12""".splitlines()


def array(name: str, *shape: int, **more: object) -> dict:
    return {"name": name, "dtype": "i32", "shape": shape, **more}


def write(path: Path, weights: dict[str, list[int]], buffers: list[dict], **members) -> Path:
    header, data = {}, b""
    for name, values in weights.items():
        ends = [len(data), len(data) + 4 * len(values)]
        header[name] = {"dtype": "I32", "shape": [len(values)], "data_offsets": ends}
        data += struct.pack(f"<{len(values)}i", *values)
    text, stored = json.dumps(header).encode(), path.with_suffix(".safetensors")
    stored.write_bytes(struct.pack("<Q", len(text)) + text + data)
    buffers = [array(name, len(each), kind="stored") for name, each in weights.items()] + buffers
    document = {"uopd_batch": 2, "weights": stored.name, "buffers": buffers, **members}
    path.write_text(json.dumps(document))
    return path


def rows(path: Path, factor: int, sizes=(1, 2, 8), pad: bool = False, ballast: int = 1) -> Path:
    """out = x * factor, with an entry for each number of rows."""
    entries = [
        {
            "name": f"rows{size}",
            "inputs": [array("x", size, WIDTH, axes=["rows", None])],
            "outputs": [array("out", size, WIDTH, axes=["rows", None])],
            "calls": [{"program": f"p{size}", "views": ["out", "x", "factor", "nothing"]}],
        }
        for size in sizes
    ]
    weights = {"factor": [factor], "nothing": [0] * WIDTH * max(sizes), "ballast": [0] * ballast}
    programs = {f"p{size}": multiply_add(size * WIDTH) for size in sizes}
    return write(path, weights, [], entries=entries, programs=programs, pad=pad)


def running_sum(path: Path, factor: int) -> Path:
    """total += x * factor, and out = total."""
    entry = {
        "name": "add",
        "inputs": [array("x", 1, WIDTH)],
        "outputs": [array("out", 1, WIDTH)],
        "calls": [
            {"program": "p", "views": ["next", "x", "factor", "total"]},
            {"copy": "next", "to": "total"},
            {"copy": "next", "to": "out"},
        ],
    }
    weights, scratch = {"factor": [factor], "total": [0] * WIDTH}, array("next", WIDTH)
    buffers, programs = [scratch | {"kind": "scratch"}], {"p": multiply_add(WIDTH)}
    return write(path, weights, buffers, entries=[entry], programs=programs)


COUNT = """%0 = buffer i32 1
    %1 = const i32 0
    %2 = const i32 1
    %3 = load i32 %0 %1
    %4 = add i32 %3 %2
    store %0 %1 %4""".splitlines()

# Goes round as often as its first view says, or for ever if that is negative.
SPIN = """%0 = buffer i32 1
    %1 = buffer i32 1
    %2 = const i32 0
    %3 = const i32 2
    store %1 %2 %2
    %4 = loop
    %5 = load i32 %1 %2
    %6 = add i32 %5 %3
    store %1 %2 %6
    %7 = load i32 %0 %2
    %8 = div i32 %5 %3
    %9 = ne bool %7 %8
    %10 = lt bool %7 %2
    %11 = or bool %9 %10
    end %4 %11""".splitlines()


def counters(path: Path, ballast: int = 1) -> Path:
    """A step adds one to `first`, spins, and adds one to `last`, which is its output. It faults if
    `x` is negative."""
    entry = {
        "name": "step",
        "inputs": [array("spins"), array("x")],
        "outputs": [array("out", view="last")],
        "calls": [
            {"program": "count", "views": ["first"]},
            {"program": "spin", "views": ["spins", "spun"]},
            {"program": "check", "views": ["spun", "x", "first", "spun"]},
            {"copy": "last", "to": "spun"},  # so that the planner cannot count it earlier
            {"program": "count", "views": ["spun"]},
            {"copy": "spun", "to": "last"},
        ],
    }
    weights = {"first": [0], "ballast": [0] * ballast, "last": [0]}
    programs = {"count": COUNT, "spin": SPIN, "check": multiply_add(1)}
    return write(path, weights, [array("spun", kind="scratch")], entries=[entry], programs=programs)


def edit(path: Path, change: Callable[[dict], object]) -> Path:
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))
    return path


def read_weights(path: Path) -> dict[str, list[int]]:
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    header.pop("__metadata__", None)
    spans = {name: data[start:][slice(*each["data_offsets"])] for name, each in header.items()}
    return {name: memoryview(span).cast("i").tolist() for name, span in spans.items()}


def reverse_keys(value: dict | list) -> None:
    for each in value.values() if isinstance(value, dict) else value:
        if isinstance(each, dict | list):
            reverse_keys(each)
    if isinstance(value, dict):
        items = list(value.items())
        value.clear()
        value.update(reversed(items))
