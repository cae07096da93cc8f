"""Fourier transforms, as products with a constant matrix. A last axis of 2 is a complex number."""

from __future__ import annotations

from typing import Any

import numpy as np
from tinygrad.tensor import Tensor

from uopd.onnx.operators.indexing import take
from uopd.onnx.operators.table import Site, only, operator, tinygrads
from uopd.onnx.values import numpy_dtype, shape_of

LARGEST_MATRIX = 1 << 26  # elements


def _transform(site: Site, x: Tensor, length: int, inverse: bool, onesided: bool) -> Tensor:
    """Transforms along the axis before the last. The transform is linear, so NumPy's result for
    each unit vector is one row of its matrix."""
    points, parts = shape_of(x)[-2:]
    if points * parts * length * 2 > LARGEST_MATRIX:
        raise ValueError(f"a transform of {length} points is too long to be done as a product")
    units = np.eye(points)[:, None, :] * np.array([1, 1j])[:parts, None]
    if inverse and onesided:
        matrix = np.fft.irfft(units, length)[..., None]
    else:
        rows = (np.fft.ifft if inverse else np.fft.fft)(units, length)
        rows = rows[..., : length // 2 + 1] if onesided else rows
        matrix = np.stack([rows.real, rows.imag], -1)
    flat = site.tensor(matrix.reshape(points * parts, -1).astype(numpy_dtype(x.dtype)))
    return (x.flatten(-2) @ flat).unflatten(-1, matrix.shape[2:])


@operator("HammingWindow", known=[0])
def hamming_window(site: Site, size: Any, **attributes: Any) -> Any:
    if site.opset >= 29:
        raise NotImplementedError("from opset 29 on, its coefficients are attributes")
    return tinygrads("HammingWindow")(size, **attributes)


@operator("DFT", known=[1, 2])
def dft(
    site: Site,
    x: Tensor,
    length: Any = None,
    axis: Any = None,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    default_axis = 1 if site.opset < 20 else -2
    axis = default_axis if axis is None else only(axis)
    if length is None:
        points = shape_of(x)[axis]
        length = 2 * (points - 1) if inverse and onesided else points
    result = _transform(site, x.transpose(axis, -2), only(length), bool(inverse), bool(onesided))
    return result.transpose(axis, -2)


@operator("STFT", known=[1, 3])
def stft(
    site: Site,
    signal: Tensor,
    step: Any,
    window: Tensor | None = None,
    length: Any = None,
    onesided: int = 1,
) -> Tensor:
    signal = signal if signal.ndim == 3 else signal.unsqueeze(-1)
    samples = shape_of(signal)[1]
    width = shape_of(window)[0] if window is not None else only(length or samples)
    starts = np.arange(0, samples - width + 1, only(step))
    frames = take(site, signal, starts[:, None] + np.arange(width), 1)
    windowed = frames if window is None else frames * window.unsqueeze(-1)
    return _transform(site, windowed.contiguous(), width, False, bool(onesided))
