"""GGUF files in the shapes and block formats of real models, with seeded random weights.

tinygrad and llama.cpp both load them, so the two are timed on the same bytes with no download.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Format
from numpy.typing import NDArray


class Shape(NamedTuple):
    architecture: str
    blocks: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head: int
    vocabulary: int
    tied: bool = True  # whether the embedding is the output's matrix too


SHAPES = {
    "llama1b": Shape("llama", 16, 2048, 8192, 32, 8, 64, 128256),
    "llama8b": Shape("llama", 32, 4096, 14336, 32, 8, 128, 128256, tied=False),
    "qwen06b": Shape("qwen3", 28, 1024, 3072, 16, 8, 128, 151936),
    "small": Shape("llama", 12, 768, 2048, 12, 4, 64, 49152),
    "tiny": Shape("llama", 1, 256, 256, 4, 2, 64, 2048),
}
# The format of most matrices, and of those that llama.cpp keeps finer.
MIXES = {
    "f16": (Format.F16, Format.F16),
    "q8": (Format.Q8_0, Format.Q8_0),
    "q4km": (Format.Q4_K, Format.Q6_K),
}


def matrix(random: np.random.Generator, kind: Format, rows: int, columns: int) -> NDArray[Any]:
    """Its values have a mean near 0, and each row a length near 1."""
    if kind is Format.F16:
        return np.asarray(random.standard_normal((rows, columns), np.float32) / columns**0.5, "f2")
    count, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.frombuffer(bytearray(random.bytes(rows * columns // count * size)), np.uint8)
    halves, blocks = blocks.view(np.float16).reshape(-1, size // 2), blocks.reshape(-1, size)
    scale = halves[:, -1:] if kind is Format.Q6_K else halves[:, : 1 + (kind is Format.Q4_K)]
    scale[:] = 1
    if kind is Format.Q4_K:  # each group's offset is the middle of its range
        scale[:, 1], blocks[:, 8:12] = 7.5, blocks[:, 4:8]
        blocks[:, 12:16] = blocks[:, 12:16] % 16 * 0x11
    scale /= gguf.dequantize(blocks[:64], kind).std() * columns**0.5
    return np.reshape(blocks, (rows, -1))


def matrices(shape: Shape, usual: Format, fine: Format) -> Iterator[tuple[str, Format, int, int]]:
    width, queries, keys = shape.width, shape.heads * shape.head, shape.kv_heads * shape.head
    yield "token_embd", fine if shape.tied else usual, shape.vocabulary, width
    if not shape.tied:
        yield "output", fine, shape.vocabulary, width
    for block in range(shape.blocks):
        inner = block - shape.blocks // 8
        varied = fine if inner < 0 or 8 * block >= 7 * shape.blocks or inner % 3 == 2 else usual
        yield f"blk.{block}.attn_q", usual, queries, width
        yield f"blk.{block}.attn_k", usual, keys, width
        yield f"blk.{block}.attn_v", varied, keys, width
        yield f"blk.{block}.attn_output", usual, width, queries
        yield f"blk.{block}.ffn_gate", usual, shape.hidden, width
        yield f"blk.{block}.ffn_up", usual, shape.hidden, width
        yield f"blk.{block}.ffn_down", varied, width, shape.hidden


def write(path: Path, name: str) -> None:
    """`name` is SHAPE-MIX."""
    shape, mix = SHAPES[name.partition("-")[0]], MIXES[name.partition("-")[2]]
    writer, random = gguf.GGUFWriter(path, shape.architecture), np.random.default_rng(0)
    writer.add_block_count(shape.blocks)
    writer.add_context_length(1 << 15)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.hidden)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head)
    writer.add_value_length(shape.head)
    writer.add_rope_dimension_count(shape.head)
    writer.add_rope_freq_base(5e5)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(shape.vocabulary)
    writer.add_tokenizer_model("none")
    writer.add_token_list(list(map(str, range(shape.vocabulary))))
    norms = {"attn_norm": shape.width, "ffn_norm": shape.width}
    if shape.architecture == "qwen3":
        norms |= {"attn_q_norm": shape.head, "attn_k_norm": shape.head}
    norms = {f"blk.{n}.{norm}": size for n in range(shape.blocks) for norm, size in norms.items()}
    for norm, size in (norms | {"output_norm": shape.width}).items():
        writer.add_tensor(f"{norm}.weight", np.ones(size, np.float32))
    for tensor, kind, rows, columns in matrices(shape, *mix):
        writer.add_tensor(f"{tensor}.weight", matrix(random, kind, rows, columns), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
