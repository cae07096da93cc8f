"""Times attention in the shapes of real models, frozen on uopd, beside PyTorch.

uopd runs plain tinygrad code. PyTorch runs its own fused kernels, and FlexAttention for a soft cap.
"""

from __future__ import annotations

import functools
import math

import torch
from tinygrad import Tensor
from torch.nn.attention import flex_attention

from scripts.bench.tiles import Array, Case, main

CAP, WINDOW = 50.0, 1024


def attended(q: Array, k: Array, v: Array, causal: bool) -> Array:
    side = Tensor if isinstance(q, Tensor) else torch.nn.functional
    grouped = q.shape[1] != k.shape[1]
    return side.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=grouped)


def forward(
    name: str, q: tuple[int, int, int, int], causal: bool = False, keys: int = 0, groups: int = 1
) -> Case:
    k = q[0], q[1] // groups, keys or q[2], q[3]
    name = f"forward: {name} {'x'.join(map(str, q))}"
    return Case(name, "float16", (q, k, k), lambda *qkv: [attended(*qkv, causal)], 1)  # type: ignore[call-arg]


def both_ways(name: str, shape: tuple[int, int, int, int], causal: bool) -> Case:
    def compute(q: Array, k: Array, v: Array, pushed: Array) -> list[Array]:
        if isinstance(q, Tensor):
            out = attended(q, k, v, causal)
            return [out, *out.gradient(q, k, v, gradient=pushed)]
        q, k, v = (each.detach().requires_grad_() for each in (q, k, v))
        out = attended(q, k, v, causal)
        return [out.detach(), *torch.autograd.grad(out, (q, k, v), pushed)]

    return Case(
        f"with gradients: {name} {'x'.join(map(str, shape))}", "float16", (shape,) * 4, compute, 1
    )


def in_window(row: Array, key: Array) -> Array:
    return (row >= key) & (row - key < WINDOW)


@functools.cache
def flexible(length: int) -> Array:
    mask = flex_attention.create_block_mask(
        lambda _b, _h, row, key: in_window(row, key), 1, 1, length, length
    )
    compiled = torch.compile(flex_attention.flex_attention)
    return functools.partial(
        compiled, score_mod=lambda s, _b, _h, _r, _k: capped(s), block_mask=mask
    )


def capped(score: Array) -> Array:
    return (score / CAP).tanh() * CAP


def soft_capped(q: Array, k: Array, v: Array) -> list[Array]:
    if not isinstance(q, Tensor):
        return [flexible(q.shape[2])(q, k, v)]
    scores = capped(q.matmul(k.transpose(-1, -2), dtype="float32") / math.sqrt(q.shape[3]))
    at = Tensor.arange(q.shape[2])
    return [in_window(at[:, None], at).where(scores, -math.inf).softmax(-1).cast(v.dtype) @ v]


CASES = [
    forward("GPT-2", (8, 12, 1024, 64), causal=True),
    forward("GPT-2 medium", (4, 16, 2048, 64), causal=True),
    forward("Llama 1B", (1, 32, 4096, 64), causal=True, groups=4),
    forward("Llama 8B", (1, 32, 4096, 128), causal=True, groups=4),
    forward("Phi-3", (1, 32, 2048, 96), causal=True),
    forward("Gemma 2B", (2, 8, 2048, 256), causal=True, groups=8),
    forward("BERT", (32, 12, 512, 64)),
    forward("MiniLM", (64, 12, 256, 32)),
    forward("ViT-B", (64, 12, 197, 64)),
    forward("Whisper", (4, 12, 1500, 64)),
    forward("Whisper across", (8, 12, 448, 64), keys=1500),
    forward("Stable Diffusion", (2, 8, 4096, 40)),
    both_ways("GPT-2 medium", (4, 16, 2048, 64), causal=True),
    both_ways("BERT", (32, 12, 512, 64), causal=False),
    Case("soft cap and window 1x32x4096x64", "float16", ((1, 32, 4096, 64),) * 3, soft_capped, 1),
]

if __name__ == "__main__":
    main(CASES, __doc__)
