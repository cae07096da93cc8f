"""Resize and GridSample, which read an array between its elements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tinygrad.dtype import dtypes
from tinygrad.tensor import Tensor

from uopd.onnx.graph import Array
from uopd.onnx.operators.indexing import take
from uopd.onnx.operators.table import Site, along, operator, widened
from uopd.onnx.values import numpy_dtype, shape_of

ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _cubic_near(distance: Any, a: float) -> Any:
    """Gives Keys's weight for a distance up to 1, as `_cubic_far` does from 1 to 2."""
    return ((a + 2) * distance - (a + 3)) * distance * distance + 1


def _cubic_far(distance: Any, a: float) -> Any:
    return ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a


# ---- Resize ----


@dataclass(frozen=True)
class Resizing:
    """The attributes of a Resize. It works an axis at a time, with tables made on the host."""

    antialias: int = 0
    coordinate_transformation_mode: str = "half_pixel"
    cubic_coeff_a: float = -0.75
    exclude_outside: int = 0
    extrapolation_value: float = 0.0
    mode: str = "nearest"
    nearest_mode: str = "round_prefer_floor"

    @property
    def crops(self) -> bool:
        return self.coordinate_transformation_mode == "tf_crop_and_resize"

    def positions(self, old: int, new: int, scale: float, region: Sequence[float]) -> Array:
        """Returns where each result lies in the input. Ties depend on this being in float32."""
        place, ratio = np.arange(new, dtype=np.float32), np.float32(scale)
        centres = (place + 0.5) / ratio - 0.5
        start, end = map(np.float32, region)
        modes = {
            "half_pixel": centres,
            "half_pixel_symmetric": old / 2 * (1 - new / (ratio * old)) + centres,
            "pytorch_half_pixel": centres if new > 1 else place,
            "tf_half_pixel_for_nn": (place + 0.5) / ratio,
            "asymmetric": place / ratio,
            "align_corners": place * (old - 1) / max(new - 1, 1),
            "tf_crop_and_resize": start * (old - 1) + place * (end - start) * (old - 1) / (new - 1)
            if new > 1
            else place + (start + end) * (old - 1) / 2,
        }
        return np.asarray(modes[self.coordinate_transformation_mode])

    def taps(self, positions: Array, old: int, scale: float) -> tuple[Array, Array]:
        """Returns the indices and weights of the elements that are summed, a row for each tap."""
        stretch = min(scale, 1) if self.antialias else 1
        reach = math.ceil((2 if self.mode == "cubic" else 1) / stretch)
        indices = np.floor(positions) + np.arange(1 - reach, reach + 1)[:, None]
        distance, a = np.abs(indices - positions) * stretch, self.cubic_coeff_a
        if self.mode == "cubic":
            weights = np.where(distance <= 1, _cubic_near(distance, a), _cubic_far(distance, a))
            weights[distance >= 2] = 0
        else:
            weights = np.maximum(1 - distance, 0)
        if self.exclude_outside:
            weights[(indices < 0) | (indices >= old)] = 0
        with np.errstate(invalid="ignore"):  # a position that is cropped away may have no weights
            return indices.clip(0, old - 1).astype(np.int64), weights / weights.sum(0)

    def resample(self, site: Site, x: Tensor, axis: int, positions: Array, scale: float) -> Tensor:
        old = shape_of(x)[axis]
        if self.mode == "nearest":
            nearest = ROUNDINGS[self.nearest_mode](positions).clip(0, old - 1).astype(np.int64)
            repeats = len(positions) // old
            if np.array_equal(nearest, np.arange(old).repeat(repeats)):
                return x.repeat_interleave(repeats, axis)
            return take(site, x, nearest, axis)
        x = widened(x)
        indices, weights = self.taps(positions, old, scale)
        factors = site.tensor(weights.astype(numpy_dtype(x.dtype)))
        terms = [
            take(site, x, tap, axis) * along(factors[number], axis, x.ndim)
            for number, tap in enumerate(indices)
        ]
        return Tensor.usum(*terms)


def _resize(
    site: Site,
    x: Tensor,
    roi: list[float] | None = None,
    scales: list[float] | None = None,
    sizes: list[int] | None = None,
    axes: list[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
    **attributes: Any,
) -> Tensor:
    resizing, dtype = Resizing(**attributes), x.dtype
    axes = axes or list(range(x.ndim))
    olds = [shape_of(x)[axis] for axis in axes]
    bounds = roi if resizing.crops and roi else [0.0] * len(axes) + [1.0] * len(axes)
    regions = zip(bounds[: len(axes)], bounds[len(axes) :], strict=True)
    if sizes:
        scales = [new / old for new, old in zip(sizes, olds, strict=True)]
        if keep_aspect_ratio_policy != "stretch":
            common = min(scales) if keep_aspect_ratio_policy == "not_larger" else max(scales)
            scales, sizes = [common] * len(axes), [int(common * old + 0.5) for old in olds]
    elif scales:
        sizes = [int(np.float32(scale) * old) for scale, old in zip(scales, olds, strict=True)]
    else:
        raise ValueError("it has neither scales nor sizes")
    if sizes == olds and not resizing.crops:
        return x
    inside = []
    for axis, old, new, scale, region in zip(axes, olds, sizes, scales, regions, strict=True):
        positions = resizing.positions(old, new, scale, region)
        if (scale == 1 and not resizing.crops) or np.array_equal(positions, np.arange(old)):
            continue
        x = resizing.resample(site, x, axis, positions, scale)
        if resizing.crops:
            inside.append(
                along(site.tensor((positions >= 0) & (positions <= old - 1)), axis, x.ndim)
            )
    for mask in inside:
        x = mask.where(x, resizing.extrapolation_value)
    return x if dtypes.is_float(dtype) or x.dtype == dtype else x.clip(dtype.min, dtype.max)


@operator("Resize", "Upsample", known=[1, 2, 3])
def resize(site: Site, x: Tensor, *settings: Any, **attributes: Any) -> Tensor:
    """Before opset 11 the scales come second, and there is one way to place and to round."""
    if site.opset >= 11 and site.node.op_type == "Resize":
        return _resize(site, x, *settings, **attributes)
    scales = attributes.pop("scales", None) or settings[0]
    for axis, scale in enumerate(scales):
        attributes["nearest_mode"] = "ceil" if scale < 1 else "floor"
        attributes["coordinate_transformation_mode"] = "asymmetric"
        x = _resize(site, x, None, [scale], None, [axis], **attributes)
    return x


# ---- GridSample ----


def _reflected(position: Tensor, low: float, high: float) -> Tensor:
    if high == low:
        return position.const_like(low)
    period = 2 * (high - low)
    phase = position - low - ((position - low) / period).floor() * period
    return low + phase.minimum(period - phase)


def _grid_taps(
    coordinate: Tensor, size: int, mode: str, padding_mode: str, align_corners: int
) -> list[tuple[Tensor, Tensor, Tensor]]:
    """For one axis, returns each tap's index and weight, and whether it lies within the array."""
    low, high = (0.0, size - 1.0) if align_corners else (-0.5, size - 0.5)
    position = (coordinate + 1) * ((high - low) / 2) + low
    if mode == "nearest":
        taps = [(position.round(), position.const_like(1))]
    else:
        first = position.floor()
        beyond = position - first
        taps = [(first, 1 - beyond), (first + 1, beyond)]
        if mode.endswith("cubic"):
            a = Resizing.cubic_coeff_a
            taps = [
                (first - 1, _cubic_far(1 + beyond, a)),
                (first, _cubic_near(beyond, a)),
                (first + 1, _cubic_near(1 - beyond, a)),
                (first + 2, _cubic_far(2 - beyond, a)),
            ]
    found = []
    for index, weight in taps:
        inside = ((index >= 0) & (index < size)) | (padding_mode != "zeros")
        if padding_mode == "reflection":
            index = _reflected(index, low, high).round()
        found.append((index.clip(0, size - 1).int(), weight, inside))
    return found


@operator("GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    batch, channels, *sizes = shape_of(x)
    points = widened(grid).reshape(batch, 1, -1, len(sizes))
    axes = [
        _grid_taps(points[..., -1 - axis], size, mode, padding_mode, align_corners)
        for axis, size in enumerate(sizes)
    ]
    planes = x.flatten(2).contiguous()
    terms: list[Tensor] = []
    for corner in itertools.product(*axes):
        indices, weights, insides = zip(*corner, strict=True)
        flat = Tensor.usum(*(i * math.prod(sizes[axis + 1 :]) for axis, i in enumerate(indices)))
        values = planes.gather(2, flat.contiguous().expand(batch, channels, -1))
        terms.append(Tensor.uprod(*insides).where(values * Tensor.uprod(*weights), 0))
    return Tensor.usum(*terms).reshape(batch, channels, *shape_of(grid)[1:-1])
