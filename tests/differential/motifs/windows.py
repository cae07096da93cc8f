"""Convolutions and resizes."""

import numpy as np

from differential.bounded import Bounded
from differential.graph import Value
from differential.program import gradient, motif


@motif(
    "masks",
    "overlaps",
    "overlaps",
    "activations",
    "activations",
    "factors",
    "*_on_*",
    "simd",
    weight=4,
)
def convolution(p):
    taps, stride, side = p.pick(2, 3, 3), p.pick(1, 1, 2), p.pick(6, 8)
    groups, inputs, outputs = p.pick((1, 8, 16), (1, 8, 16), (8, 1, 1))
    x = p.data(p.dtype, groups, inputs, side, side, kind=p.pick("normal", "wide"))
    w = p.data(p.dtype, groups, outputs, inputs, taps, taps, kind=p.pick("normal", "special"))
    x = x.call("relu") if p.chance(0.6) else x
    # For each output pixel and tap, the number of the pixel that it sees, or 0 in the padding.
    numbers = np.pad(np.arange(1, side * side + 1).reshape(side, side), 1)
    sources = np.lib.stride_tricks.sliding_window_view(numbers, (taps, taps))[::stride, ::stride]
    flat = x.expected.moved(
        lambda a: np.pad(a.reshape(groups, inputs, -1), [(0, 0), (0, 0), (1, 0)])
    )
    patches = flat.moved(
        lambda a: a[:, None, :, sources].reshape(groups, 1, inputs, *sources.shape)
    )
    weights = w.expected.moved(lambda a: a[:, :, :, None, None])

    def convolve(x, w):
        images, filters = x.reshape(1, -1, side, side), w.reshape(-1, inputs, taps, taps)
        y = images.conv2d(filters, groups=groups, stride=stride, padding=1)
        return y.reshape(groups, outputs, *y.shape[2:])

    y = Value((patches * weights).sum((2, 5, 6)), convolve, x, w)
    pushed = p.data(p.dtype, *y.shape, kind="normal")
    slopes = pushed.expected.moved(lambda a: a[:, :, None, :, :, None, None])
    parts = (slopes * weights).sum(1).moved(lambda a: a.reshape(groups, inputs, 1, -1))
    sees = Bounded(sources.ravel() == np.arange(1, side * side + 1)[:, None], "bool")
    pulled = sees.where(parts, Bounded(0, p.dtype)).sum(-1).moved(lambda a: a.reshape(x.shape))
    edges = [(0, 0), (0, 0), (1, 1), (1, 1)]
    return [
        y.moved(lambda x: x.pad(edges), lambda a: np.pad(a, edges)),
        gradient(pulled, y, x, pushed),
        gradient((slopes * patches).sum((3, 4)), y, w, pushed),
    ]


@motif("copies", "copies", "tma", "shifts", "registers", weight=2)
def stacked_convolutions(p):
    """What lies between them may have its channels moved last."""
    channels, rows, columns = p.pick(16, 64, 64), p.pick(3, 5), p.pick(4, 6)
    x = p.data(p.dtype, 2, 8, rows, columns, kind=p.pick("normal", "wide", "special"))
    wide = convolved(x, p.data(p.dtype, channels, 8, 1, 1, kind="normal"))
    wide = p.pick(wide, wide.call("relu"))
    narrow = convolved(wide, p.data(p.dtype, 16, channels, 3, 3, kind=p.pick("normal", "special")))
    result = convolved(narrow, p.data(p.dtype, 16, 16, 1, 1, kind="normal")) + narrow
    return [result, *([wide.reduced("max", 1)] if p.chance(0.3) else [])]


@motif("shifts", "shifts", "shifts", weight=2)
def channels_last(p):
    kinds = "normal", "special", "wide"
    dtype = p.pick("half", "bfloat16")
    x = p.data(dtype, 2, 3, p.pick(4, 5), 64, kind=p.pick(*kinds))
    image = x.moved(lambda x: x.permute(0, 3, 1, 2), lambda a: a.transpose(0, 3, 1, 2))
    return [convolved(image, p.data(dtype, 16, 64, 3, 3, kind=p.pick(*kinds)))]


@motif()
def pointwise_gradient(p):
    x, w = p.data(p.dtype, 2, 8, 4, 5), p.data(p.dtype, 16, 8, 1, 1)
    y, pushed = convolved(x, w), p.data(p.dtype, 2, 16, 4, 5)
    pulled = convolved(pushed, w.moved(lambda w: w.transpose(0, 1), lambda a: a.swapaxes(0, 1)))
    return [gradient(pulled.expected, y, x, pushed)]


def convolved(x, w):
    """With a stride of 1, and so much padding that the image keeps its size."""
    taps, edge = w.shape[-1], (w.shape[-1] // 2,) * 2

    def patches(image):
        padded = np.pad(image, [(0, 0), (0, 0), edge, edge])
        return np.lib.stride_tricks.sliding_window_view(padded, (taps, taps), (2, 3))[:, None]

    terms = x.expected.moved(patches) * w.expected.moved(lambda a: a[:, :, None, None])
    return Value(terms.sum((2, 5, 6)), lambda x, w: x.conv2d(w, padding=taps // 2), x, w)


@motif()
def resize(p):
    before = p.pick(20, 24, 29)
    after = p.pick(2, 3) * before + p.pick(0, 7)
    x, pushed = p.operand(4, before), p.operand(4, after)
    places = (np.arange(after, dtype=np.float32) * np.float32(before / after)).astype(int)
    y = x.moved(lambda x: x.interpolate((after,), "nearest"), lambda a: a[:, places])
    takes = Bounded(places == np.arange(before)[:, None], "bool")
    pulled = takes.where(pushed.expected.moved(lambda a: a[:, None]), Bounded(0, p.dtype)).sum(-1)
    return [y, gradient(pulled, y, x, pushed)]
