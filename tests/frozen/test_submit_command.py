"""uopd submit, inspect and trace, and the C programs that use libuopd."""

from __future__ import annotations

import io
import json
import os
import pty
import subprocess
from pathlib import Path

import numpy as np
import pytest
from batches import SCALE, VERSION1, command, gather, identity, write_batch
from harness import BINARY, Daemon
from numpy.lib.format import write_array

import uopd


def npy(array: np.ndarray, version: tuple[int, int] | None = None) -> bytes:
    write_array(stream := io.BytesIO(), array, version)
    return stream.getvalue()


ONE_TO_FOUR = npy(np.arange(1, 5, dtype=np.float32))
PAIR = npy(np.zeros(2, np.int32))


def test_outputs_are_printed_for_people_or_for_programs(cpu: Daemon):
    arguments = "submit", SCALE, "--in", "x=-"
    assert (
        command(cpu, *arguments, stdin=ONE_TO_FOUR).stdout
        == b"out: f32 [4]\n[3.0, 5.0, 7.0, 9.0]\n"
    )
    report = json.loads(command(cpu, *arguments, "--json", "--repeat", 5, stdin=ONE_TO_FOUR).stdout)
    assert report["outputs"] == {"out": [3, 5, 7, 9]}
    assert report["runs"] == 5 and 0 < report["median_us"] <= report["p99_us"]


def test_a_large_output_is_abridged_for_people(cpu: Daemon, tmp_path: Path):
    x = npy(np.arange(-1, 599, dtype=np.int16).reshape(2, 300))
    done = command(cpu, "submit", identity(tmp_path, "i16", (2, 300)), "--in", "x=-", stdin=x)
    assert done.stdout.decode().splitlines()[1:] == [
        "[[-1, 0, 1, ..., 296, 297, 298],",
        " [299, 300, 301, ..., 596, 597, 598]]",
    ]


@pytest.mark.parametrize(
    ("dtype", "numpy_dtype", "order", "version"),
    [
        ("f32", "<f4", "C", (1, 0)),
        ("f32", ">f4", "F", (2, 0)),
        ("f64", ">f8", "C", (3, 0)),
        ("f16", "<f2", "F", (1, 0)),
        ("i64", ">i8", "F", (1, 0)),
        ("i8", "i1", "C", (1, 0)),
        ("u32", "<u4", "C", (1, 0)),
        ("bool", "?", "F", (1, 0)),
    ],
)
def test_every_kind_of_npy_file_is_read(cpu, tmp_path, dtype, numpy_dtype, order, version):
    x = (np.arange(-12, 12).reshape(2, 3, 4) * 1234.567).astype(np.int64).astype(numpy_dtype, order)
    (tmp_path / "x.npy").write_bytes(npy(x, version))
    arguments = "submit", identity(tmp_path, dtype, x.shape), "--in", f"x={tmp_path}/x.npy"
    np.testing.assert_array_equal(
        np.load(io.BytesIO(command(cpu, *arguments, "--out", "out=-").stdout)), x
    )
    assert json.loads(command(cpu, *arguments, "--json").stdout)["outputs"]["out"] == x.tolist()


@pytest.mark.parametrize(
    ("dtype", "bits", "values"),
    [
        ("f16", np.uint16([1, 0xFC00, 0x7E00]).view("f2"), [2**-24, "-Infinity", "NaN"]),
        ("bf16", np.uint16([0x3FC0, 0x7F80, 0xC000]), [1.5, "Infinity", -2]),
        ("e4m3", np.uint8([0x7E, 0x7F, 0x01]), [448, "NaN", 2**-9]),
        ("e5m2", np.uint8([0x7B, 0x7C, 0xBC]), [57344, "Infinity", -1]),
        ("e4m3fnuz", np.uint8([0x7F, 0x80, 0x40]), [240, "NaN", 1]),
    ],
)
def test_narrow_floats_are_printed_by_value(cpu, tmp_path, dtype, bits, values):
    arguments = "submit", identity(tmp_path, dtype, (3,)), "--in", "x=-", "--json"
    printed = json.loads(command(cpu, *arguments, stdin=npy(bits)).stdout)["outputs"]["out"]
    assert [v if isinstance(v, str) else np.float32(v) for v in printed] == values


def test_a_loop_prints_a_line_for_each_round(cpu: Daemon, tmp_path: Path):
    inputs = "--in", "x=-", "--in", "n=0", f"--out=y={tmp_path}/y.npy"
    loop = "--loop", 99, "--feed", "x=y", "--advance", "n=1", "--stop", "first=6"
    done = command(cpu, "submit", VERSION1, *inputs, *loop, stdin=PAIR)
    assert [json.loads(line) for line in done.stdout.splitlines()] == [
        {"round": n, "outputs": {"first": first, "calls": n + 1}}
        for n, first in enumerate([1, 3, 6])
    ]
    assert np.load(tmp_path / "y.npy").tolist() == [6, 63]


@pytest.mark.parametrize(
    ("arguments", "stdin", "code", "message"),
    [
        ("--in x=- --in n=0", PAIR, 4, "no-daemon"),
        ("--in x=-", PAIR, 3, 'input "n" (integer from -5 to 5000) is missing; add --in n=NUMBER'),
        ("--in z=-", PAIR, 3, 'version1.json: there is no input "z"; it has "x", "n"'),
        ("--in n=1 --in n=2", b"", 3, "given twice"),
        ("--in n=one", b"", 3, 'expected a whole number, found "one"'),
        ("--in x=- --in n=5001", PAIR, 3, 'input "n" is 5001'),
        ("--in x=absent.npy", b"", 3, 'input "x": absent.npy: cannot open it'),
        ("--in x=-", ONE_TO_FOUR, 3, "standard input: expected i32 [2], found f32 [4]"),
        ("--in x=-", PAIR[:-1], 3, "cut short: i32 [2] takes 8 bytes, and 7 follow"),
        ("--in x=-", PAIR[:20], 3, "cut short inside its header"),
        ("--in x=-", PAIR + b"!", 3, "too long"),
        ("--in x=-", PAIR.replace(b"NUMPY\1", b"NUMPY\4"), 3, "version 4"),
        ("--in x=-", npy(np.zeros(2, np.complex64)), 3, "dtype '<c8'"),
        ("--in x=-", npy(np.zeros(2, "i4,i4")), 3, "a plain dtype"),
        ("--in x=-", b"1,2\n", 3, "not a .npy file"),
        ("--out z=z.npy", b"", 3, 'no output "z"'),
        ("--in x=- --in n=0 --loop 2 --feed x=y --feed x=y", PAIR, 3, "fed or advanced twice"),
        ("--in x", b"", 2, "expected NAME=VALUE"),
        ("--repeat 0", b"", 2, "--repeat: expected 1 to"),
        ("--feed x=y", b"", 2, "need --loop"),
        ("--out y=- --json", b"", 2, "must be alone"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_mistake_is_found_without_a_daemon(arguments: str, stdin: bytes, code: int, message: str):
    done = command(None, "submit", VERSION1, *arguments.split(), stdin=stdin, code=code)
    assert message in done.stderr.decode() and not done.stdout


@pytest.mark.harmful
def test_a_failed_run_exits_with_1(cpu: Daemon, tmp_path: Path):
    done = command(
        cpu, "submit", gather(tmp_path), "--in", "x=-", stdin=npy(np.array(9, np.int32)), code=1
    )
    assert b"gather" in done.stderr


def test_large_weights_show_progress_on_a_terminal_alone(cpu: Daemon, tmp_path: Path):
    size = 64 << 20
    header = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    with open(tmp_path / "w", "wb") as weights:
        weights.truncate(weights.write(len(header).to_bytes(8, "little") + header) + size)
    buffers = [{"name": "w", "kind": "stored", "dtype": "u8", "shape": [size]}]
    path = write_batch(tmp_path / "m.json", weights="w", buffers=buffers, calls=[])
    assert command(cpu, "submit", path).stderr == b""
    screen, terminal = pty.openpty()
    subprocess.run([BINARY, "submit", path], env=cpu.env, stderr=terminal, check=True)
    shown = b""
    while b"\n" not in shown:
        shown += os.read(screen, 4096)
    os.close(screen)
    os.close(terminal)
    assert b"] 32 of 64 MiB" in shown and b"#] 64 of 64 MiB" in shown


@pytest.mark.clang
def test_a_long_wait_for_the_compiler_shows_on_a_terminal(start_daemon, tmp_path: Path):
    compiler, hold, x = tmp_path / "cc", tmp_path / "hold", tmp_path / "x.npy"
    compiler.write_text(f'#!/bin/sh\nwhile [ -e {hold} ]; do sleep 0.05; done\nexec clang "$@"\n')
    compiler.chmod(0o755)
    x.write_bytes(ONE_TO_FOUR)
    daemon = start_daemon("cpu", "compile", env={"UOPD_COMPILER": str(compiler)})
    daemon.status()
    hold.touch()
    (screen, terminal), submit = pty.openpty(), [BINARY, "submit", SCALE, "--in", f"x={x}"]
    with subprocess.Popen(
        submit, env=daemon.env, stdout=subprocess.PIPE, stderr=terminal
    ) as client:
        os.close(terminal)
        with open(screen, "rb") as shown:
            line = shown.readline()
            hold.unlink()
            assert b"[3.0, 5.0, 7.0, 9.0]" in client.stdout.read()
    assert line.startswith(b"uopd: waiting for the daemon's compiler, which has 1 jobs left")


def test_inspect_needs_no_daemon(tmp_path: Path):
    lines = [
        " ".join(line.split())
        for line in command(None, "inspect", VERSION1).stdout.decode().splitlines()
    ]
    assert {
        "x i32 [2]",
        "n integer from -5 to 5000",
        "first i32 []",
        "add 12 1",
        "stored 12 bytes",
    } <= set(lines)
    assert b"%9 = add i32 %8 %3\n" in command(None, "inspect", VERSION1, "--program", "add").stdout
    (short := tmp_path / "short.json").write_bytes(VERSION1.read_bytes()[:400])
    assert b"short.json: line 12" in command(None, "inspect", short, code=3).stderr


def test_trace_writes_a_timeline_and_sums_it_up(cpu: Daemon, tmp_path: Path):
    model, path = uopd.load(VERSION1, cpu.socket), tmp_path / "trace.json"
    arguments = [BINARY, "trace", path, "--seconds", "0.2"]
    with subprocess.Popen(arguments, env=cpu.env, stdout=subprocess.PIPE, text=True) as tracer:
        while tracer.poll() is None:
            model(x=[0, 0], n=0)
        rows = {line.split()[0]: line.split()[1] for line in tracer.stdout}
    events = json.loads(path.read_text())["traceEvents"]
    runs = [e for e in events if (e["name"], e.get("cat")) == ("add", "run")]
    assert int(rows["add"]) == len(runs) > 0
    (add,) = (each for each in json.loads(path.read_text())["programs"] if each["name"] == "add")
    assert add["bytes"] > 0 and add["floor_us"] >= 0


def test_a_trace_that_fills_up_ends_early_and_says_so(cpu: Daemon, tmp_path: Path):
    busy = write_batch(
        tmp_path / "busy.json",
        buffers=[{"name": "b", "kind": "zeros", "dtype": "i32", "shape": [1]}],
        calls=[{"program": "clear", "views": ["b"]}] * 500,
        programs={"clear": ["%0 = buffer i32 1", "%1 = const i32 0", "store %0 %1 %1"]},
    )
    model = uopd.load(busy, cpu.socket)
    arguments = [BINARY, "trace", tmp_path / "trace.json", "--seconds", "600"]
    with subprocess.Popen(arguments, env=cpu.env, stdout=subprocess.PIPE, text=True) as tracer:
        while tracer.poll() is None:
            model()
        assert "ended early" in tracer.stdout.read()


def test_the_c_example_runs_a_model(cpu: Daemon, tmp_path: Path):
    np.float32([1, 9, 3, 4]).tofile(tmp_path / "x")
    done = command(cpu, SCALE, tmp_path / "x", program="run_model")
    assert done.stdout == b"out: greatest at 1, 19\n"


@pytest.mark.parametrize(
    "mode", [[], ["--loop"], ["--rate", "100"]], ids=["calls", "loop", "paced"]
)
def test_the_latency_benchmark_reports(cpu: Daemon, mode: list[str]):
    done = command(cpu, VERSION1, "--seconds", 0.1, "--warm", 0, *mode, program="latency")
    report = json.loads(done.stdout)
    assert 0 <= report["median_us"] <= report["p99_us"]
    assert 0 < report["runs"] <= (12 if "--rate" in mode else 1e7)
