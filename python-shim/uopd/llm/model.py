"""Loads tinygrad's language model, and changes what it gets wrong or does slowly."""

from __future__ import annotations

import numpy as np
from tinygrad import Tensor, UOp, dtypes, nn
from tinygrad.dtype import DType
from tinygrad.llm.gguf import gguf_load
from tinygrad.llm.model import (
    ExpertWeights,
    FFNBlock,
    GatedDeltaNetBlock,
    MLATransformerBlock,
    Transformer,
    TransformerBlock,
)

from uopd.llm.delta_rule import DeltaBlock
from uopd.llm.feed_forward import FeedForward
from uopd.llm.header import Header
from uopd.llm.rope import rotations
from uopd.llm.settings import Settings

ROUTER = "ffn_gate_inp"  # keeps its inputs' precision, since it makes a choice


class AttentionBlock(FeedForward, TransformerBlock):
    pass


class LatentBlock(FeedForward, MLATransformerBlock):
    pass


BLOCKS = {
    TransformerBlock: AttentionBlock,
    MLATransformerBlock: LatentBlock,
    GatedDeltaNetBlock: DeltaBlock,
}


class Linear:
    """Stores a layer's inputs as the dtype that it `takes`, and gives its float32 sums as the one
    that it `gives`. Matrix units take half at several times the speed of float32."""

    def __init__(self, layer: nn.Linear, takes: DType, gives: DType = dtypes.float32) -> None:
        self.weight, self.bias, self.takes, self.gives = layer.weight, layer.bias, takes, gives

    def __call__(self, x: Tensor) -> Tensor:
        sums = x.cast(self.takes).contiguous().dot(self.weight.T, dtype=dtypes.float32)
        return (sums if self.bias is None else sums + self.bias).cast(self.gives)


class Experts:
    """Does for experts what Linear does for a layer."""

    def __init__(self, layer: ExpertWeights, takes: DType) -> None:
        self.weight, self.takes = layer.weight, takes

    def __call__(self, chosen: Tensor, x: Tensor) -> Tensor:
        rows, weights = x.cast(self.takes).contiguous(), self.weight[chosen].transpose(-1, -2)
        return rows.unsqueeze(-2).dot(weights, dtype=dtypes.float32).squeeze(-2)


class Model:
    """`data` has the file's bytes. The model has state for one sequence."""

    def __init__(self, data: Tensor, header: Header, settings: Settings) -> None:
        self.transformer = model = Transformer.from_gguf(data, settings.context)[0]
        config, dtype = model.blk[0].config, dtypes.half if settings.in_half else dtypes.float32
        has_divisors = "rope_freqs.weight" in header.tensors
        divisors = gguf_load(data)[1]["rope_freqs.weight"].numpy() if has_divisors else None
        positions = model.max_context + max(settings.chunks)
        table = rotations(header, config.rope_dim, positions, divisors)
        angles = Tensor(table.astype(np.float32)).cast(dtype).realize()
        for block in model.blk:
            give_state(block, angles)
            replace_layers(block, dtype)
            block.__class__ = BLOCKS[type(block)]
        self.head = Linear(model.output, dtype)

    def read(self, tokens: Tensor, at: UOp) -> Tensor:
        """Adds tokens to the state, from position `at` on. Returns their last activations."""
        x = self.transformer.token_embd(tokens).float()
        for block in self.transformer.blk:
            x = block(x, at)
        return x

    def logits(self, token: Tensor, at: UOp) -> Tensor:
        return self.head(self.transformer.output_norm(self.read(token, at))).flatten()


def give_state(block: FFNBlock, angles: Tensor) -> None:
    """Gives attention its cache and its angles, before tinygrad makes them without scaling. Both
    have room for a chunk beyond the context, so that no position and count can pass their ends."""
    config, positions = block.config, angles.shape[0]
    if isinstance(block, TransformerBlock):
        shape = 2, 1, config.n_kv_heads, positions, config.head_dim
        block.cache_kv, block.freqs_cis = Tensor.zeros(shape, dtype=dtypes.half), angles
    elif isinstance(block, MLATransformerBlock):
        width = config.kv_lora_rank + config.rope_dim
        block.cache_k, block.freqs_cis = Tensor.zeros(1, 1, positions, width), angles


def replace_layers(block: FFNBlock, dtype: DType) -> None:
    """Makes a block's matmuls ones of `dtype`. With its queries in that, attention's are too."""
    for name, layer in list(vars(block).items()):
        if name == "attn_q" and isinstance(block, TransformerBlock):
            setattr(block, name, Linear(layer, dtype, dtype))
        elif isinstance(layer, nn.Linear) and name != ROUTER:
            setattr(block, name, Linear(layer, dtype))
        elif isinstance(layer, ExpertWeights):
            setattr(block, name, Experts(layer, dtype))
