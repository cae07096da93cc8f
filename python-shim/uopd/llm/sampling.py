"""Draws the next token on the device, with no sort."""

from __future__ import annotations

from tinygrad import Tensor, dtypes

from uopd.llm.engine import NOT_FINITE

REACH = 20.0  # a token whose score lies farther below the best is in no nucleus
LEVELS, SEARCHES = 64, 2  # each search narrows the nucleus's edge down to one of so many levels
LIFT = 64.0  # more than noise can add or take, so that a score which can win is above zero


def sampled(logits: Tensor, temperature: Tensor, top_p: Tensor) -> Tensor:
    """Returns a token, or NOT_FINITE. The largest of the scores plus Gumbel noise is a draw from
    their softmax. With a temperature of 0 it is the first of the likeliest."""
    logits = logits.contiguous()
    scores = (logits - logits.max()) / temperature.maximum(1e-20)
    noise = -(-Tensor.rand(*scores.shape, contiguous=False).maximum(1e-12).log()).log()
    is_kept = (top_p >= 1) | (scores >= edge_of_nucleus(scores, top_p))
    lifted = scores + (temperature > 0).where(noise, 0) + LIFT
    return first_largest((is_kept & (lifted > 0)).where(lifted, 0))


def edge_of_nucleus(scores: Tensor, top_p: Tensor) -> Tensor:
    """Returns the highest level at and above which the tokens have `top_p` of the probability."""
    edge, step, wanted = Tensor([-REACH]), REACH, None
    for _ in range(SEARCHES):
        step /= LEVELS
        levels = edge + Tensor.arange(LEVELS) * step
        above = (scores >= levels[:, None]).where(scores.exp(), 0).sum(1).contiguous()
        wanted = top_p * above[0] if wanted is None else wanted
        edge = (edge + (above[1:] >= wanted).sum() * step).contiguous()
    return edge


def first_largest(values: Tensor) -> Tensor:
    """Finds the first of the largest of some floats that are not negative, and so are in the order
    of their bits. That takes one maximum, where `argmax` takes two."""
    count = int(values.shape[0])
    places = (count - Tensor.arange(count)).cast(dtypes.uint64)
    best = (values.bitcast(dtypes.uint32).cast(dtypes.uint64) << 32 | places).max()
    return (best >> 32 > 0).where(count - (best & 0xFFFFFFFF).cast(dtypes.int32), NOT_FINITE)
