"""Causal attention in one pass, written by hand in the tile ops."""

from functools import reduce
from math import e, log2

import numpy as np
from device.translate.writing import WARPGROUPS, Program, Value, column_of, row_of
from tinygrad.helpers import ceildiv, round_up

ROWS = 64 * WARPGROUPS


def across_quad(value, combine):
    """Four neighbouring threads share a row."""
    for mask in (1, 2):
        value = combine(value, value.then("shuffle", mask))
    return value


def attention(heads, length, width, keys=64, slots=2, dtype="f16"):
    """Its buffers are out in f32, q, k and v. A warpgroup takes 64 queries, and `keys` a step."""
    p = Program("attention")
    out, q, k, v = (p.add("buffer", t, heads * length * width) for t in ("f32", *[dtype] * 3))
    columns, tiles = round_up(width, 64), ceildiv(length, ROWS)
    q_stage = p.stage(q, length, width, 1, ROWS, columns)
    k_stage, v_stage = (p.stage(each, length, width, slots, keys, columns) for each in (k, v))
    scores, weights = p.add("private", "f32", keys // 2), p.add("private", dtype, keys // 2)
    sums, most, total = (p.add("private", "f32", size) for size in (width // 2, 2, 2))
    warpgroup, own_row, own_column = p.warpgroups()
    pair, head = p.block(0, ceildiv(tiles, 2)), p.block(1, heads) * (length * width)
    scale = log2(e) / width**0.5

    def fetch(stage, step, steps):
        p.copy(stage, step % slots, head, step * keys, 0, step < steps)

    def attend(step, steps, row=None):
        """With a `row`, keys past it are masked."""
        queries = p.tile(q_stage, 0, warpgroup * 64)
        p.wgmma(scores, queries, p.tile(k_stage, step % slots), width, adds=False)
        fetch(k_stage, step + slots, steps)
        seen = {i: scores[i] for i in range(keys // 2)}
        if row is not None:
            lead = row - step * keys - own_column
            for i, score in seen.items():
                seen[i] = p.apply("where", lead < column_of(i) - row_of(i), "-inf", score)
        for half in range(2):
            own = {i: score for i, score in seen.items() if row_of(i) == 8 * half}
            peak = across_quad(reduce(Value.max, own.values(), most[half]), Value.max)
            repair, offset = ((most[half] - peak) * scale).then("exp2_ftz"), peak * -scale
            most[half], running = peak, total[half] * repair
            for i, score in own.items():
                weight = p.apply("fma", score, scale, offset).then("exp2_ftz")
                weights[i], running = weight.cast(dtype), running + weight
            total[half] = running
            for i in range(width // 2):
                if row_of(i) == 8 * half:
                    sums[i] = sums[i] * repair
        p.wgmma(sums, weights, p.tile(v_stage, step % slots, transposed=True), keys, adds=True)
        fetch(v_stage, step + slots, steps)

    # A block takes a long tile of queries and a short one, so that all take as long.
    with p.range(p.apply("where", pair * 2 + 1 < tiles, p.value(2), 1)) as turn:
        top = p.apply("where", turn < 1, tiles - 1 - pair, pair) * ROWS
        row, clear = top + warpgroup * 64 + own_row, top // keys
        steps = clear + ROWS // keys
        p.copy(q_stage, 0, head, top, 0)
        for step in range(slots):
            fetch(k_stage, p.value(step), steps), fetch(v_stage, p.value(step), steps)
        most[0] = most[1] = "-inf"
        total[0] = total[1] = 0
        for i in range(width // 2):
            sums[i] = 0
        with p.range(clear) as step:
            attend(step, steps)
        with p.range(ROWS // keys) as step:
            attend(clear + step, steps, row)
        shares = [across_quad(total[half], Value.__add__).then("recip") for half in range(2)]
        for i in range(0, width // 2, 2):
            two = p.stack([sums[j] * shares[row_of(i) // 8] for j in (i, i + 1)])
            at = head + (row + row_of(i)) * width + own_column + column_of(i)
            out.store(at, two, row + row_of(i) < length)
    return p


def reference(q, k, v):
    q, k, v = (np.asarray(each, np.float64) for each in (q, k, v))
    scores = q @ k.swapaxes(-1, -2) / q.shape[-1] ** 0.5
    scores = np.where(np.tri(q.shape[-2], dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v
