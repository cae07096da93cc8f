"""Layers of ordinary sizes, each with schedules to force on it. An empty pattern forces none."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import NamedTuple

from tinygrad import Tensor

Compute = Callable[..., Tensor]

ON_WAVES = [f"*_{tile}_on_*" for tile in ("128x128x*", "64x64x*", "32x32x*", "128x32x*")]
TILES = "128x256x64", "128x128x64", "128x128x128", "128x64x128", "64x64x64", "64x64x256"
BY_TMA = [f"tma_{tile}" for tile in TILES]
IN_REGISTERS = [f"registers,wgmma_{tile}x*" for tile in ("256x64", "256x32", "128x128")]
IN_THREADS = ["", "elements_1*", "elements_2*"]


class Trial(NamedTuple):
    name: str
    compute: Compute
    shapes: tuple[tuple[int, ...], ...]
    dtypes: str  # a letter for each input, as in NumPy: e is half, and f float32
    force: str


def trials(
    compute: Compute, dtypes: str, forces: list[str], *inputs: tuple[tuple[int, ...], ...]
) -> list[Trial]:
    pairs = itertools.product(inputs, forces)
    return [Trial(compute.__name__, compute, shapes, dtypes, force) for shapes, force in pairs]


def linear(x: Tensor, w: Tensor) -> Tensor:
    return x @ w.T


def linear_and_gelu(x: Tensor, w: Tensor) -> Tensor:
    return (x @ w.T).gelu()


def convolution(x: Tensor, w: Tensor) -> Tensor:
    return x.conv2d(w, padding=1)


def channels_last(x: Tensor, w: Tensor) -> Tensor:
    return convolution(x.permute(0, 3, 1, 2), w).permute(0, 2, 3, 1)


def transpose(x: Tensor) -> Tensor:
    return x.T


def activation(x: Tensor) -> Tensor:
    return x.silu()


def row_sums(x: Tensor) -> Tensor:
    return x.square().sum(1)


def matrices(*sizes: tuple[int, int, int]) -> list[tuple[tuple[int, ...], ...]]:
    return [((m, k), (n, k)) for m, n, k in sizes]


LARGE = matrices((4096, 1024, 4096), (8192, 2048, 512), (65536, 256, 64))
SMALL = matrices((512, 2048, 2048), (196, 1024, 256), (128, 384, 1536))
IMAGES = (32, 56, 64), (32, 14, 256), (1, 28, 128)  # the batch, the side and the channels
PLANES = [((n, c, side, side), (c, c, 3, 3)) for n, side, c in IMAGES]
PIXELS = [((n, side, side, c), (c, c, 3, 3)) for n, side, c in IMAGES]
ARRAYS = [((side, 1024),) for side in (256, 4096)]

TRIALS = [
    *trials(linear, "ee", BY_TMA + ON_WAVES[:2], *LARGE),
    *trials(linear, "ee", BY_TMA[1:] + ON_WAVES, *SMALL),
    *trials(linear_and_gelu, "ee", BY_TMA[:3], LARGE[1]),
    *trials(linear, "ff", ["planes", "registers"], LARGE[1], SMALL[0]),
    *trials(linear, "fe", IN_REGISTERS[:2], *matrices((512, 8192, 2048), (32, 8192, 2048))),
    *trials(convolution, "ee", ["overlaps", "registers", ON_WAVES[1]], *PLANES),
    *trials(channels_last, "ee", IN_REGISTERS + ON_WAVES[:2], *PIXELS),
    *trials(activation, "e", IN_THREADS, *ARRAYS),
    *trials(transpose, "f", IN_THREADS, *ARRAYS),
    *trials(row_sums, "f", [""], *ARRAYS),
]
