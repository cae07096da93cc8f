"""Writes GGUF files in the shapes and block formats of real models, with seeded random weights.

tinygrad, uopd.llm and llama.cpp all load them, and so are timed on the same bytes with no download.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Format
from numpy.typing import NDArray
from tokenizers import pre_tokenizers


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
    "experts": Shape("qwen3moe", 12, 2048, 768, 32, 4, 128, 151936, tied=False),
    "hybrid08b": Shape("qwen35", 24, 1024, 3584, 8, 2, 256, 248320),
    "small": Shape("llama", 12, 768, 2048, 12, 4, 64, 49152),
    "tiny": Shape("llama", 1, 256, 256, 4, 2, 64, 2048),
}
EXPERTS, EXPERTS_USED = 128, 8
DELTA_HEADS, DELTA_HEAD, CONVOLUTION = 16, 128, 4  # of a hybrid's recurrent blocks
ATTENTION_INTERVAL = 4  # one block in so many of a hybrid has attention

# The format of most matrices, and of those that llama.cpp keeps finer.
MIXES = {
    "f16": (Format.F16, Format.F16),
    "bf16": (Format.BF16, Format.BF16),
    "q8": (Format.Q8_0, Format.Q8_0),
    "q4km": (Format.Q4_K, Format.Q6_K),
    "q5k": (Format.Q5_K, Format.Q6_K),
    "iq4xs": (Format.IQ4_XS, Format.Q6_K),
    "mxfp4": (Format.MXFP4, Format.Q8_0),
}
MIDDLE_CODES = {Format.Q4_K: 7.5, Format.Q5_K: 15.5}  # of the formats with an offset in each group
EXPONENT_OF_ONE = 127  # as MXFP4 holds its scales

Entry = tuple[str, Format, tuple[int, ...]]  # a tensor's name, format and shape


def rows_of(random: np.random.Generator, kind: Format, rows: int, columns: int) -> NDArray[Any]:
    """Returns rows whose values have a mean near 0, and whose lengths are near 1."""
    count, size = gguf.GGML_QUANT_SIZES[kind]
    if count == 1:
        values = random.standard_normal((rows, columns), np.float32) / columns**0.5
        return np.asarray(gguf.quantize(values, kind))
    data = np.frombuffer(bytearray(random.bytes(rows * columns // count * size)), np.uint8)
    blocks = data.reshape(-1, size)

    def excess() -> np.float32:
        return np.float32(gguf.dequantize(blocks[:64], kind).std() * columns**0.5)

    if kind is Format.MXFP4:
        blocks[:, 0] = EXPONENT_OF_ONE
        blocks[:, 0] -= round(np.log2(excess()))
        return data.reshape(rows, -1)
    halves = blocks.view(np.float16)
    scales = halves[:, -1:] if kind is Format.Q6_K else halves[:, : 1 + (kind in MIDDLE_CODES)]
    scales[:] = 1
    if kind in MIDDLE_CODES:  # each group's offset is the middle of its range
        scales[:, 1], blocks[:, 8:12] = MIDDLE_CODES[kind], blocks[:, 4:8]
        blocks[:, 12:16] = blocks[:, 12:16] % 16 * 0x11
    scales /= excess()
    return data.reshape(rows, -1)


def attention(shape: Shape, usual: Format, varied: Format) -> Iterator[Entry]:
    queries, keys = shape.heads * shape.head, shape.kv_heads * shape.head
    gates = queries if shape.architecture == "qwen35" else 0
    yield "attn_q.weight", usual, (queries + gates, shape.width)
    yield "attn_k.weight", usual, (keys, shape.width)
    yield "attn_v.weight", varied, (keys, shape.width)
    yield "attn_output.weight", usual, (shape.width, queries)
    if shape.architecture != "llama":
        yield "attn_q_norm.weight", Format.F32, (shape.head,)
        yield "attn_k_norm.weight", Format.F32, (shape.head,)


def delta_rule(shape: Shape, usual: Format, varied: Format) -> Iterator[Entry]:
    inner = DELTA_HEADS * DELTA_HEAD
    yield "attn_qkv.weight", varied, (3 * inner, shape.width)
    yield "attn_gate.weight", usual, (inner, shape.width)
    yield "ssm_conv1d.weight", Format.F32, (3 * inner, CONVOLUTION)
    yield "ssm_alpha.weight", usual, (DELTA_HEADS, shape.width)
    yield "ssm_beta.weight", usual, (DELTA_HEADS, shape.width)
    yield "ssm_a", Format.F32, (DELTA_HEADS,)
    yield "ssm_dt.bias", Format.F32, (DELTA_HEADS,)
    yield "ssm_norm.weight", Format.F32, (DELTA_HEAD,)
    yield "ssm_out.weight", usual, (shape.width, inner)


def feed_forward(shape: Shape, usual: Format, varied: Format) -> Iterator[Entry]:
    suffix, experts = ("_exps", [EXPERTS]) if shape.architecture == "qwen3moe" else ("", [])
    if experts:
        yield "ffn_gate_inp.weight", Format.F32, (EXPERTS, shape.width)
    yield f"ffn_gate{suffix}.weight", usual, (*experts, shape.hidden, shape.width)
    yield f"ffn_up{suffix}.weight", usual, (*experts, shape.hidden, shape.width)
    yield f"ffn_down{suffix}.weight", varied, (*experts, shape.width, shape.hidden)


def entries(shape: Shape, mix: str) -> Iterator[Entry]:
    (usual, fine), is_hybrid = MIXES[mix], shape.architecture == "qwen35"
    yield "token_embd.weight", fine if shape.tied else usual, (shape.vocabulary, shape.width)
    yield "output_norm.weight", Format.F32, (shape.width,)
    if not shape.tied:
        yield "output.weight", fine, (shape.vocabulary, shape.width)
    for block in range(shape.blocks):
        inner = block - shape.blocks // 8
        is_finer = inner < 0 or 8 * block >= 7 * shape.blocks or inner % 3 == 2
        varied = fine if is_finer and mix == "q4km" else usual
        mixer = delta_rule if is_hybrid and (block + 1) % ATTENTION_INTERVAL else attention
        for norm in "attn_norm", "post_attention_norm" if is_hybrid else "ffn_norm":
            yield f"blk.{block}.{norm}.weight", Format.F32, (shape.width,)
        for part in mixer, feed_forward:
            for name, kind, sizes in part(shape, usual, varied):
                yield f"blk.{block}.{name}", kind, sizes


def add_settings(writer: gguf.GGUFWriter, shape: Shape) -> None:
    is_hybrid = shape.architecture == "qwen35"
    writer.add_block_count(shape.blocks)
    writer.add_context_length(1 << 15)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.hidden)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head)
    writer.add_value_length(shape.head)
    writer.add_rope_dimension_count(64 if is_hybrid else shape.head)
    writer.add_rope_freq_base(5e5)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(shape.vocabulary)
    if shape.architecture == "qwen3moe":
        writer.add_expert_count(EXPERTS)
        writer.add_expert_used_count(EXPERTS_USED)
        writer.add_expert_feed_forward_length(shape.hidden)
    if is_hybrid:
        writer.add_rope_dimension_sections([11, 11, 10, 0])
        writer.add_full_attention_interval(ATTENTION_INTERVAL)
        writer.add_ssm_conv_kernel(CONVOLUTION)
        writer.add_ssm_state_size(DELTA_HEAD)
        writer.add_ssm_group_count(DELTA_HEADS)
        writer.add_ssm_time_step_rank(DELTA_HEADS)
        writer.add_ssm_inner_size(DELTA_HEADS * DELTA_HEAD)


def add_tokenizer(writer: gguf.GGUFWriter, size: int) -> None:
    """Gives each byte a token, and fills the vocabulary with numbers. None of them ends a text."""
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    tokens += map(str, range(len(tokens), size))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.NORMAL] * size)
    writer.add_token_merges(["a b"])


def write(path: Path, name: str) -> None:
    """`name` is SHAPE-MIX."""
    shape_name, _, mix = name.partition("-")
    shape, random = SHAPES[shape_name], np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, shape.architecture)
    add_settings(writer, shape)
    add_tokenizer(writer, shape.vocabulary)
    for tensor, kind, (*outer, columns) in entries(shape, mix):
        if outer:
            rows = rows_of(random, kind, int(np.prod(outer)), columns)
            writer.add_tensor(tensor, rows.reshape(*outer, -1), raw_dtype=kind)
        else:
            value = -0.05 if tensor.endswith("ssm_a") else 1  # which makes a state decay slowly
            writer.add_tensor(tensor, np.full(columns, value, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    names = [f"{shape}-{mix}" for shape in SHAPES for mix in MIXES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    described = f"SHAPE is one of {', '.join(SHAPES)}, and MIX one of {', '.join(MIXES)}"
    parser.add_argument("names", nargs="+", choices=names, metavar="SHAPE-MIX", help=described)
    options = parser.parse_args()
    for name in options.names:
        write(options.folder / f"{name}.gguf", name)


if __name__ == "__main__":
    main()
