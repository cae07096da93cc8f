"""Draws the next token on the device, with no sort."""

from __future__ import annotations

import math

from tinygrad import Tensor, dtypes

from uopd.llm.engine import NOT_FINITE

PARTS = 128  # of the vocabulary, which are reduced side by side
REACH = 20.0  # a token whose score lies farther below the best is in no nucleus
LEVELS, SEARCHES = 8, 4  # each search narrows the nucleus's edge down to one of so many levels
LIFT = 64.0  # more than noise can add or take, so that a score which can win is above zero


def sampled(logits: Tensor, temperature: Tensor, top_p: Tensor) -> Tensor:
    """Returns a token, or NOT_FINITE. The largest of the scores plus Gumbel noise is a draw from
    their softmax. With a temperature of 0 it is the first of the likeliest."""
    count = int(logits.shape[0])
    logits = logits.contiguous().pad((0, -count % (8 * PARTS)), value=-math.inf).reshape(PARTS, -1)
    scores = (logits - largest(logits)) / temperature.maximum(1e-20)
    weights = scores.exp().contiguous()
    exponential = -Tensor.rand(*scores.shape, contiguous=False).maximum(1e-12).log()
    noise = -exponential.log()
    is_kept = (top_p >= 1) | (weights >= edge_of_nucleus(weights, top_p))
    lifted = (scores + (temperature > 0).where(noise, 0) + LIFT).contiguous()
    return first_largest((is_kept & (lifted > 0)).where(lifted, 0))


def largest(values: Tensor) -> Tensor:
    return values.max(1).contiguous().max()


def edge_of_nucleus(weights: Tensor, top_p: Tensor) -> Tensor:
    """Returns the highest level at and above which the weights have `top_p` of their sum."""
    edge, step, wanted = Tensor([-REACH]), REACH, None
    for _ in range(SEARCHES):
        step /= LEVELS
        levels = (edge + Tensor.arange(LEVELS) * step).exp()[:, None, None]
        above = (weights >= levels).where(weights, 0).sum(2).contiguous().sum(1).contiguous()
        wanted = top_p * above[0] if wanted is None else wanted
        edge = (edge + (above[1:] >= wanted).sum() * step).contiguous()
    return edge.exp()


def first_largest(values: Tensor) -> Tensor:
    """Finds the first of the largest of some floats that are not negative, and so are in the order
    of their bits. That takes one maximum, where `argmax` takes two."""
    count = int(values.numel())
    places = (count - Tensor.arange(count)).reshape(values.shape).cast(dtypes.uint64)
    best = largest(values.bitcast(dtypes.uint32).cast(dtypes.uint64) << 32 | places)
    return (best >> 32 > 0).where(count - (best & 0xFFFFFFFF).cast(dtypes.int32), NOT_FINITE)
