"""Attention and rotary embeddings. What tinygrad's do not cover is left to ONNX's functions."""

from __future__ import annotations

from typing import Any

from tinygrad.nn.onnx import Domain
from tinygrad.tensor import Tensor

from uopd.onnx.operators.table import MICROSOFT, Site, operator, tinygrads, widened
from uopd.onnx.values import shape_of

operator("Attention", domain=MICROSOFT)(tinygrads("Attention", Domain.MICROSOFT_CONTRIB_OPS))


def _heads_first(x: Tensor, heads: int) -> Tensor:
    return x if x.ndim == 4 else x.unflatten(-1, (heads, -1)).transpose(1, 2)


@operator("Attention")
def attention(
    site: Site,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    qk_matmul_output_mode: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    queries = _heads_first(q, q_num_heads)
    keys, values = _heads_first(k, kv_num_heads), _heads_first(v, kv_num_heads)
    if past_key is not None and past_value is not None:
        keys, values = past_key.cat(keys, dim=2), past_value.cat(values, dim=2)
    has_short_mask = mask is not None and mask.shape[-1] != keys.shape[2]
    is_offset = lengths is not None or (is_causal and past_key is not None)
    if has_short_mask or is_offset or softcap or any(site.node.output[3:]):
        raise NotImplementedError("this form of attention is not supported")
    group = shape_of(queries)[1] // shape_of(keys)[1]
    shared = [each.repeat_interleave(group, 1) for each in (keys, values)]
    *_, scores = tinygrads("Attention")(
        queries, *shared, mask, is_causal=is_causal, scale=scale, qk_matmul_output_mode=2
    )
    weights = widened(scores).softmax(-1).cast(q.dtype)
    if mask is not None:  # a row that is wholly masked gives zeros
        weights = weights.isnan().where(0, weights)
    y = weights @ shared[1]
    return (y if q.ndim == 4 else y.transpose(1, 2).flatten(2)), keys, values


@operator("RotaryEmbedding")
def rotary_embedding(
    site: Site,
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    **attributes: int,
) -> Any:
    if positions is None or site.node.domain:
        raise NotImplementedError("this form of rotary embedding is not supported")
    site.checked(positions, shape_of(cos)[0], least=0)
    return tinygrads("RotaryEmbedding")(x, cos, sin, positions, **attributes)
