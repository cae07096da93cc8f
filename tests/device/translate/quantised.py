"""A dequantising matmul with weights in GGUF's Q4_K blocks, written by hand in the tile ops.

A block of 256 weights is 36 words: a scale and an offset in f16, three words that pack a 6-bit
factor of each for every group of 32 weights, and then 4 bits a weight. Byte i of each 32 holds
weight i of one group in its low half, and of the next group in its high half."""

import numpy as np
from device.translate.writing import WARPGROUPS, Program, column_of, row_of
from tinygrad.helpers import round_up

BLOCK, WORDS, ROWS = 256, 36, 64 * WARPGROUPS


def factors_of(header, group):
    """The 6-bit factors of a group's scale and offset, from words 1 to 3."""
    shift = group % 4 * 8
    if group < 4:
        return [header[word] >> shift & 63 for word in (1, 2)]
    return [
        header[3] >> shift + 4 * (word - 1) & 15 | (header[word] >> shift + 6 & 3) << 4
        for word in (1, 2)
    ]


def expert_matmul(experts, rows, depth, tokens):
    """out[token, row] = x[token] . weights[expert, row], for the expert that `choice` names, and
    as many blocks of depth as it gives next. Each thread dequantises its part of the wgmma's A."""
    p, blocks = Program("q4_k"), depth // BLOCK
    out = p.add("buffer", "f32", tokens * rows)
    weights = p.add("buffer", "u32", experts * rows * blocks * WORDS)
    x, choice = p.add("buffer", "f16", tokens * depth), p.add("buffer", "u32", 2)
    columns = round_up(tokens, 8)
    stage = p.stage(x, tokens, depth, 2, columns, BLOCK)
    sums, dequantised = p.add("private", "f32", columns // 2), p.add("private", "f16", 32)
    warpgroup, own_row, own_column = p.warpgroups()
    expert = (choice[0] % experts).cast("i32")
    count = (choice[1] % (blocks + 1)).cast("i32").then("broadcast")
    row = p.block(0, rows // ROWS) * ROWS + warpgroup * 64 + own_row

    def fetch(block):
        p.copy(stage, block % 2, 0, 0, block * BLOCK, block < count)

    def dequantise(words, scales, quarter):
        """A thread's weights of two groups in its upper row, each after its index in A."""
        for eighth in range(4):
            at = (words + 4 + 8 * quarter + 2 * eighth) * 2 + own_column // 2
            packed = weights.load(at, "u16").cast("u32")
            for high in range(2):
                scale, offset = scales[2 * quarter + high]
                for byte in range(2):  # 2^23 + q, as a float, costs no conversion
                    q = (packed >> 8 * byte + 4 * high & 15 | 0x4B000000).bitcast("f32") - 2**23
                    yield 16 * high + 4 * eighth + byte, p.apply("fma", q, scale, offset)

    def scales_of(words):
        header = weights.load(words, "u32x4").lanes()
        scale, offset = (half.cast("f32") for half in weights.load(words * 2, "f16x2").lanes())
        factors = (factors_of(header, group) for group in range(8))
        return [(scale * a.cast("f32"), (0 - offset) * b.cast("f32")) for a, b in factors]

    fetch(p.value(0)), fetch(p.value(1))
    with p.range(count) as block:
        starts = [((expert * rows + row + below) * blocks + block) * WORDS for below in (0, 8)]
        scales = [scales_of(words) for words in starts]
        for quarter in range(4):
            for half in range(2):
                for i, weight in dequantise(starts[half], scales[half], quarter):
                    dequantised[i + 2 * half] = weight.cast("f16")
            p.wgmma(sums, dequantised, p.tile(stage, block % 2, 0, 64 * quarter), 64, adds=True)
        fetch(block + 2)
    for i in range(columns // 2):
        token = own_column + column_of(i)
        out.store(token * rows + row + row_of(i), sums[i], token < tokens)
    return p


def random_blocks(random, *shape):
    blocks = random.integers(0, 2**32, (*shape, WORDS), np.uint32)
    blocks.view(np.float16)[..., :2] = random.uniform(0.001, 0.01, (*shape, 2))
    return blocks


def reference(blocks):
    """The weights in float64, by bytes, as ggml reads them."""
    data = blocks.view(np.uint8)
    scale, offset = np.moveaxis(blocks.view(np.float16)[..., :2, None].astype(np.float64), -2, 0)
    first, second, third = data[..., 4:8], data[..., 8:12], data[..., 12:16]
    scales = scale * np.concatenate([first & 63, third & 15 | first >> 6 << 4], -1)
    offsets = offset * np.concatenate([second & 63, third >> 4 | second >> 6 << 4], -1)
    packed = data[..., 16:].reshape(*blocks.shape[:-1], 4, 32)
    q = np.stack([packed & 15, packed >> 4], -2).reshape(*blocks.shape[:-1], 8, 32)
    return (q * scales[..., None] - offsets[..., None]).reshape(*blocks.shape[:-2], -1)
