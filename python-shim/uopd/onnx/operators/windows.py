"""Convolutions and pools."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tinygrad.dtype import dtypes
from tinygrad.helpers import ceildiv
from tinygrad.tensor import Tensor

from uopd.onnx.operators.indexing import scatter_elements
from uopd.onnx.operators.table import Site, operator, tinygrads, widened
from uopd.onnx.values import shape_of


def _with_pads(x: Tensor, kernel: Sequence[int], attributes: dict[str, Any]) -> dict[str, Any]:
    """Turns `auto_pad` into `pads`. tinygrad overlooks dilations, and crops by a long stride."""
    if not (mode := attributes.get("auto_pad", "")).startswith("SAME"):
        return attributes
    ones = [1] * len(kernel)
    strides, dilations = attributes.get("strides", ones), attributes.get("dilations", ones)
    totals = [
        max((ceildiv(size, stride) - 1) * stride + (width - 1) * dilation + 1 - size, 0)
        for size, width, stride, dilation in zip(
            shape_of(x)[2:], kernel, strides, dilations, strict=True
        )
    ]
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    pads = less + more if mode == "SAME_UPPER" else more + less
    return attributes | {"auto_pad": "NOTSET", "pads": pads}


@operator("Conv")
def conv(x: Tensor, w: Tensor, bias: Tensor | None = None, **attributes: Any) -> Any:
    """A depthwise one has no use for matrix units, so its products of halves stay exact."""
    if w.shape[1] == 1 and attributes.get("group", 1) > 1 and dtypes.is_float(x.dtype):
        x, w = widened(x), widened(w)
    return tinygrads("Conv")(x, w, bias, **_with_pads(x, shape_of(w)[2:], attributes))


@operator("ConvTranspose")
def transposed_conv(*inputs: Tensor, auto_pad: str = "NOTSET", **attributes: Any) -> Any:
    """tinygrad takes VALID, which is no padding, for SAME."""
    mode = "NOTSET" if auto_pad == "VALID" else auto_pad
    return tinygrads("ConvTranspose")(*inputs, auto_pad=mode, **attributes)


@operator("AveragePool")
def average_pool(x: Tensor, kernel_shape: list[int], **attributes: Any) -> Any:
    return tinygrads("AveragePool")(x, kernel_shape, **_with_pads(x, kernel_shape, attributes))


@operator("MaxPool")
def max_pool(
    x: Tensor, kernel_shape: list[int], storage_order: int = 0, **attributes: Any
) -> tuple[Tensor, Tensor]:
    """tinygrad's indices count within a plane, and ONNX's within the whole array."""
    attributes = _with_pads(x, kernel_shape, attributes)
    values, indices = tinygrads("MaxPool")(x, kernel_shape, **attributes)
    batch, channels, *plane = shape_of(x)
    if storage_order:
        coordinates = [
            indices // math.prod(plane[axis + 1 :]) % size for axis, size in enumerate(plane)
        ]
        indices = sum(each * math.prod(plane[:axis]) for axis, each in enumerate(coordinates))
    planes = Tensor.arange(batch * channels).reshape(batch, channels, *[1] * len(plane))
    return values, indices + planes.cast(dtypes.int64) * math.prod(plane)


@operator("MaxUnpool", known=[2])
def max_unpool(
    site: Site,
    x: Tensor,
    indices: Tensor,
    output_shape: list[int] | None = None,
    *,
    kernel_shape: list[int],
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    rank = len(kernel_shape)
    pads, strides = pads or [0] * 2 * rank, strides or [1] * rank
    plane = [
        (size - 1) * strides[axis] + kernel_shape[axis] - pads[axis] - pads[rank + axis]
        for axis, size in enumerate(shape_of(x)[2:])
    ]
    shape = output_shape or [*shape_of(x)[:2], *plane]
    planes, area = math.prod(shape[:2]), math.prod(shape[2:])
    within = indices.reshape(planes, -1) - Tensor.arange(planes).unsqueeze(1) * area
    zeros = Tensor.zeros(planes, area, dtype=x.dtype, buffer=False)
    site.checked(within, area, least=0)
    return scatter_elements(site, zeros, within, x.reshape(planes, -1), axis=1).reshape(shape)


@operator("LpPool")
def lp_pool(x: Tensor, kernel_shape: list[int], p: int = 2, **attributes: Any) -> Any:
    """A window that `ceil_mode` lets hang over the end is summed as if zeros filled it."""
    attributes = _with_pads(x, kernel_shape, attributes)
    rank = len(kernel_shape)
    pooled = tinygrads("AveragePool")(x, kernel_shape, **attributes)
    pads = list(attributes.get("pads", [0] * 2 * rank))
    pads[rank:] = [
        end + stride
        for end, stride in zip(pads[rank:], attributes.get("strides", [1] * rank), strict=True)
    ]
    attributes |= {"auto_pad": "NOTSET", "pads": pads, "ceil_mode": 0, "count_include_pad": 1}
    means = tinygrads("AveragePool")(x.abs() ** p, kernel_shape, **attributes)
    return (means.shrink_to(pooled.shape) * math.prod(kernel_shape)) ** (1 / p)


@operator("GlobalLpPool")
def global_lp_pool(x: Tensor, p: int = 2) -> Tensor:
    return (x.abs() ** p).sum(tuple(range(2, x.ndim)), keepdim=True) ** (1 / p)


@operator("Col2Im", known=[1, 2])
def columns_to_image(
    x: Tensor, image_shape: list[int], block_shape: list[int], **attributes: Any
) -> Any:
    """It is a transposed convolution whose filters each put one channel at one place of a block."""
    rank, area = len(block_shape), math.prod(block_shape)
    pads = attributes.get("pads", [0] * 2 * rank)
    strides, dilations = (attributes.get(key, [1] * rank) for key in ("strides", "dilations"))
    room = [
        size + pads[axis] + pads[rank + axis] - (block_shape[axis] - 1) * dilations[axis] - 1
        for axis, size in enumerate(image_shape)
    ]
    blocks = [each // stride + 1 for each, stride in zip(room, strides, strict=True)]
    left_over = [each % stride for each, stride in zip(room, strides, strict=True)]
    filters = Tensor.eye(area, dtype=x.dtype).reshape(area, 1, *block_shape)
    images = tinygrads("ConvTranspose")(
        x.reshape(-1, area, *blocks), filters, output_padding=left_over, **attributes
    )
    return images.reshape(x.shape[0], -1, *image_shape)
