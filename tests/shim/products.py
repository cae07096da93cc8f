"""Random programs with the `product` op, checked against NumPy in float64."""

import math
import random

import numpy as np

from uopd.library import Batch, Call, View

# As in docs/programs.md.
THREADS, RUN = 512, 8
SHAPES = [(128, 256), (256, 128), (128, 128), (64, 256), (64, 128)]


def eighths(seed, *shape):
    """Sums of their products are exact, in any order."""
    return np.random.default_rng(seed).integers(-16, 17, shape) / 8


def stored(values, dtype, choose):
    """The bytes of a buffer that holds a matrix among NaNs, its start, and its strides."""
    unit, across_k = choose.choice((8, 8, 8, 1)), choose.random() < 0.5
    lines, run = values.T.shape if across_k else values.shape
    pitch, start = (run // unit + choose.randint(1, 2)) * unit, choose.randint(0, 3) * unit
    buffer = np.full(start + lines * pitch, np.nan, np.float32)
    buffer[start:].reshape(lines, pitch)[:, :run] = values.T if across_k else values
    bits = buffer.astype(np.float16) if dtype == "f16" else buffer.view(np.uint16)[1::2]
    return bits.tobytes(), start, f"1 {pitch}" if across_k else f"{pitch} 1"


def program(shape, dtype, operands, lengths, depth):
    """Stores each thread's sums side by side, block by block."""
    grid, count = np.ceil(np.divide(lengths, shape)).astype(int), math.prod(shape) // THREADS
    lines = [f"%0 = buffer f32 {grid.prod() * THREADS * count}", f"%1 = const i32 {depth}"]
    for axis, (data, start, strides) in enumerate(operands):
        at = axis + 1
        lines += [
            f"%{at}0 = buffer {dtype} {len(data) // 2}",
            f"%{at}1 = const i32 {start}\n%{at}2 = const i32 {lengths[axis]}",
            f"%{at}3 = matrix %{at}0 %{at}1 %{at}2 %1 {strides}",
            f"%{at}4 = const i32 {grid[axis]}\n%{at}5 = block i32 %{at}4 {axis}",
        ]
    lines.append(f"""
        %2 = private f32 {count}
        product %2 %13 %23 %15 %25 {shape[0]} {shape[1]}
        %30 = thread i32 0 {THREADS}
        %31 = const i32 {THREADS}
        %32 = const i32 {count}
        %33 = mul i32 %15 %24
        %34 = add i32 %33 %25
        %35 = mul i32 %34 %31
        %36 = add i32 %35 %30
        %37 = mul i32 %36 %32
        %38 = const i32 0""")
    for i in range(count):
        lines.append(f"%{100 + i} = load f32 %2 %38 {i}\nstore %0 %37 %{100 + i} {i}")
    return "\n".join(lines), grid


def run_program(daemon, text, inputs, count):
    """Each input is its bytes, and the offset of their view. The output starts as NaNs."""
    found, views = np.full(count, np.nan, np.float32), []
    with daemon.session() as session:
        for data, offset in [(found.tobytes(), 0), *inputs]:
            views.append(View(session.buffer_create(offset + len(data)), 0, offset, len(data)))
            session.write(views[-1], data)
        session.run(Batch([Call(session.program_create(text), len(views), 0)], views, []))
        session.read(views[0], memoryview(found).cast("B"))
    return found


def check_product(daemons, seed, most_depth, most_beyond=40):
    """Seeds take the shapes in turn. A matrix has up to `most_beyond` lines past one tile."""
    choose, shape, dtype = (
        random.Random(seed),
        SHAPES[seed % len(SHAPES)],
        ("f16", "bf16")[seed % 2],
    )
    lengths, depth = (
        [choose.randint(1, side + most_beyond) for side in shape],
        choose.randint(1, most_depth),
    )
    a, b = (eighths(seed + side, length, depth) for side, length in enumerate(lengths))
    operands = [stored(values, dtype, choose) for values in (a, b)]
    text, grid = program(shape, dtype, operands, lengths, depth)
    expected = np.zeros(grid * shape)
    expected[: lengths[0], : lengths[1]] = a @ b.T
    for daemon in daemons:
        inputs = [(data, choose.choice((0, 0, 0, 2))) for data, _, _ in operands]
        found = run_program(daemon, text, inputs, expected.size).reshape(*grid, THREADS, -1, RUN)
        by_tile = found.swapaxes(2, 3).reshape(*grid, *shape)
        np.testing.assert_array_equal(by_tile.swapaxes(1, 2).reshape(expected.shape), expected)
