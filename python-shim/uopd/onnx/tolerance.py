"""Says whether two results differ by more than rounding explains.

An element's error is taken relative to its own size plus a typical size in its array. Errors
within a few roundings pass at once. Larger ones are held against the reference's noise: how far
its own results move when its inputs and weights are shaken by a rounding error. So a model that
magnifies rounding, or rounds to codes, gets the room that it needs and no other model does.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from uopd.onnx.graph import Array, Arrays
from uopd.onnx.values import is_float

ROUNDINGS_ALLOWED = 8
LEAST_RELATIVE = 1e-4  # functions such as erf are approximated to float32's precision or less
LEAST_ABSOLUTE = 1e-6  # for what cancels to nothing
NOISE_ALLOWED = 4


def mismatch(
    found: Arrays, expected: Arrays, rounding: float, shaken: Iterable[Arrays] = ()
) -> str | None:
    """Describes the first output that differs. It reads `shaken` only as far as it has need."""
    for name, right in expected.items():
        if (found[name].shape, found[name].dtype) != (right.shape, right.dtype):
            return f'output "{name}" is {_described(found[name])}, and not {_described(right)}'
    floor = max(ROUNDINGS_ALLOWED * rounding, LEAST_RELATIVE)
    errors = {name: _errors(found[name], right, floor) for name, right in expected.items()}
    errors = {name: error for name, error in errors.items() if error.any()}
    noise = dict.fromkeys(errors, np.zeros(2))
    results = iter(shaken)
    while errors and (other := next(results, None)) is not None:
        for name in list(errors):
            if other[name].shape == expected[name].shape:
                moved = _errors(other[name], expected[name], 0)
                noise[name] = np.maximum(noise[name], [moved.max(), moved.mean()])
            if ([errors[name].max(), errors[name].mean()] <= NOISE_ALLOWED * noise[name]).all():
                del errors[name]
    for name, error in errors.items():
        worst = tuple(map(int, np.unravel_index(error.argmax(), error.shape)))
        return (
            f'output "{name}" has {found[name][worst]!s} at {list(worst)}, '
            f"and not {expected[name][worst]!s}"
        )
    return None


def _described(array: Array) -> str:
    return f"{array.dtype} {list(array.shape)}"


def _errors(found: Array, right: Array, floor: float) -> Array:
    """Returns by how much each relative error passes the floor, or 1 for one that is infinite.
    Where the reference has a NaN, the inputs were outside the model's domain, and anything goes."""
    if not is_float(right.dtype):
        apart = np.abs(found.astype(np.float64) - right.astype(np.float64))
        return np.asarray(np.where(found == right, 0, np.maximum(apart, 1)))
    infinity = np.array(np.inf, right.dtype)
    largest = float(np.nextafter(infinity, -infinity))  # a runtime may write either of the two
    found, right = (each.astype(np.float64).clip(-largest, largest) for each in (found, right))
    sizes = np.abs(right[np.abs(right) < largest])
    with np.errstate(all="ignore"):
        typical = min(sizes.mean(), max(np.median(sizes), 1)) if sizes.size else 0
        scale = np.abs(right) + typical + LEAST_ABSOLUTE / LEAST_RELATIVE
        relative = np.nan_to_num(np.abs(found - right) / scale, nan=1, posinf=1)
    return np.asarray(np.where((found == right) | np.isnan(right), 0, (relative - floor).clip(0)))
