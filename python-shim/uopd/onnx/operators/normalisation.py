"""Normalisations, where tinygrad's differ from ONNX's."""

from __future__ import annotations

from typing import Any

from tinygrad.tensor import Tensor

from uopd.onnx.operators.table import Site, operator, tinygrads, widened
from uopd.onnx.values import shape_of


@operator("LayerNormalization", "RMSNormalization")
def layer_norm(site: Site, *inputs: Tensor, stash_type: int = 1, **attributes: Any) -> Any:
    if stash_type != 1:
        raise NotImplementedError("statistics are kept only in float32")
    return tinygrads(site.node.op_type)(*inputs, **attributes)


@operator("GroupNormalization")
def group_norm(site: Site, x: Tensor, scale: Tensor, bias: Tensor, **attributes: Any) -> Any:
    """Before opset 21, the scale and bias are for each group, and not for each channel."""
    if site.opset < 21:
        channels = shape_of(x)[1] // shape_of(scale)[0]
        scale, bias = scale.repeat_interleave(channels), bias.repeat_interleave(channels)
    return tinygrads("GroupNormalization")(x, scale, bias, **attributes)


@operator("BatchNormalization")
def batch_norm(x: Tensor, *statistics: Tensor, **attributes: Any) -> Any:
    """In training mode tinygrad's takes only four axes."""
    normalise = tinygrads("BatchNormalization")
    if not attributes.get("training_mode"):
        return normalise(x, *statistics, **attributes)
    y, mean, variance = normalise(x.reshape(*shape_of(x)[:2], -1, 1), *statistics, **attributes)
    return y.reshape(x.shape), mean, variance


@operator("LRN")
def local_response_norm(x: Tensor, **attributes: Any) -> Any:
    """tinygrad's takes only four axes, and its squares overflow in half precision."""
    planes = widened(x).reshape(*shape_of(x)[:2], -1, 1)
    return tinygrads("LRN")(planes, **attributes).reshape(x.shape)


@operator("LpNormalization")
def lp_normalise(x: Tensor, axis: int = -1, p: int = 2) -> Tensor:
    x = widened(x)
    norm = x.abs().sum(axis, keepdim=True) if p == 1 else x.square().sum(axis, keepdim=True).sqrt()
    return norm.eq(0).where(0, x / norm)


@operator("EmbedLayerNormalization")
def embed_layer_norm(
    site: Site, ids: Tensor, segments: Tensor | None, *rest: Any, **attributes: Any
) -> Any:
    words, positions, segment_table, *_ = rest
    lookups = [(ids, words), (segments, segment_table), *((each, positions) for each in rest[6:])]
    for indices, table in lookups:
        if indices is not None:
            site.checked(indices, shape_of(table)[0], least=0)
    return tinygrads("EmbedLayerNormalization")(ids, segments, *rest, **attributes)
