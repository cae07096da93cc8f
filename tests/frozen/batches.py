"""Batch files for the tests, and a way to run the programs that read them."""

from __future__ import annotations

import json
import os
import subprocess
from pathlib import Path

from harness import BINARY, ROOT, Daemon

VERSION1 = Path(__file__).with_name("version1.json")
SCALE = ROOT / "scripts" / "examples" / "scale.json"


def write_batch(path: Path, **members: object) -> Path:
    path.write_text(json.dumps({"uopd_batch": 1, **members}))
    return path


def identity(folder: Path, dtype: str, shape: tuple[int, ...]) -> Path:
    """out = x."""
    return write_batch(
        folder / "identity.json",
        inputs=[{"name": "x", "dtype": dtype, "shape": shape}],
        outputs=[{"name": "out", "dtype": dtype, "shape": shape}],
        calls=[{"copy": "x", "to": "out"}],
    )


def gather(folder: Path) -> Path:
    """out = x + 1 + zeros[x], which faults unless x is 0 to 3, and never ends if x is negative."""
    lines = """
        %0 = buffer i32 1
        %1 = buffer i32 1
        %2 = buffer i32 4
        %3 = const i32 0
        %4 = loop
        %5 = load i32 %1 %3
        %6 = lt bool %5 %3
        end %4 %6
        %7 = load i32 %1 %3
        %8 = load i32 %2 %7
        %9 = const i32 1
        %10 = add i32 %7 %9
        %11 = add i32 %10 %8
        store %0 %3 %11"""
    return write_batch(
        folder / "gather.json",
        inputs=[{"name": "x", "dtype": "i32", "shape": []}],
        outputs=[{"name": "out", "dtype": "i32", "shape": []}],
        buffers=[{"name": "table", "kind": "zeros", "dtype": "i32", "shape": [4]}],
        calls=[{"program": "gather", "views": ["out", "x", "table"]}],
        programs={"gather": lines.splitlines()},
    )


def protobuf(*fields: tuple[int, int | str | bytes]) -> bytes:
    def varint(number: int) -> bytes:
        return (
            bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)
        )

    encoded = b""
    for key, value in fields:
        if isinstance(value, int):
            encoded += varint(key << 3) + varint(value)
        else:
            data = value.encode() if isinstance(value, str) else value
            encoded += varint(key << 3 | 2) + varint(len(data)) + data
    return encoded


def onnx_model(path: Path, inputs: dict, outputs, nodes: list, weights: dict | None = None) -> Path:
    """`inputs` gives each name a dtype and a shape. A node is (op, in, out)."""
    codes = {"f32": 1, "i64": 7}

    def value(name: str, dtype: str = "f32", shape=()) -> bytes:
        axes = [(1, protobuf((2 if isinstance(axis, str) else 1, axis))) for axis in shape]
        tensor = protobuf((1, codes[dtype]), (2, protobuf(*axes)))
        return protobuf((1, name), (2, protobuf((1, tensor))))

    graph = [(2, "graph")]
    for op, sources, targets in nodes:
        ends = [(1, name) for name in sources] + [(2, name) for name in targets]
        graph.append((1, protobuf(*ends, (4, op))))
    for name, array in (weights or {}).items():
        code = codes[f"{array.dtype.kind}{array.itemsize * 8}"]
        axes = [(1, axis) for axis in array.shape]
        graph.append((5, protobuf(*axes, (2, code), (8, name), (9, array.tobytes()))))
    graph += [(11, value(name, *described)) for name, described in inputs.items()]
    graph += [(12, value(name)) for name in outputs]
    path.write_bytes(protobuf((1, 8), (7, protobuf(*graph)), (8, protobuf((1, ""), (2, 17)))))
    return path


def command(
    daemon: Daemon | None, *words: object, program: str = "uopd", stdin: bytes = b"", code: int = 0
) -> subprocess.CompletedProcess[bytes]:
    """Runs one of the build's programs, which must exit with `code`."""
    done = subprocess.run(
        [BINARY.with_name(program), *map(str, words)],
        env=daemon.env if daemon else {**os.environ, "UOPD_SOCKET": f"{VERSION1}.no-daemon"},
        input=stdin,
        capture_output=True,
        timeout=100,
    )
    assert done.returncode == code, done.stderr.decode()
    return done
