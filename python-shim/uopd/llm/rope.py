"""Works out the angles of rotary position embeddings, with the scalings that GGUF files ask for."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from uopd.llm.header import Header

SCALINGS = "none", "linear", "yarn"
# YaRN leaves alone the pairs that turn more often than the first of these within the original
# context, and slows down in full those that turn less often than the second.
YARN_TURNS = 32, 1


def rotations(
    header: Header, width: int, context: int, divisors: NDArray[np.float32] | None
) -> NDArray[np.float64]:
    """Returns a row for each position: the cosines for its `width` / 2 pairs, and then the sines.
    Llama 3's files have `divisors` of those pairs' frequencies."""
    base, scaling = header.own("rope.freq_base"), header.own("rope.scaling.type", "linear")
    factor = header.own("rope.scaling.factor") or header.own("rope.scale_linear") or 1
    frequencies = base ** -(np.arange(0, width, 2) / width) / (1 if divisors is None else divisors)
    size = header.own("rope.scaling.attn_factor", 1)
    if scaling == "linear":
        frequencies /= factor
    elif scaling == "yarn":
        original = header.own("rope.scaling.original_context_length", header.own("context_length"))
        slowed = share_slowed(width, base, original)
        frequencies *= 1 - slowed + slowed / factor
        size *= 1 + 0.1 * math.log(max(factor, 1))
    angles = np.outer(np.arange(context), frequencies)
    return np.asarray(np.concatenate([np.cos(angles), np.sin(angles)], axis=1) * float(size))


def share_slowed(width: int, base: float, context: int) -> NDArray[np.float64]:
    """Returns how far YaRN slows each pair down, from 0 to 1."""
    first, last = (
        width * math.log(context / (turns * math.tau)) / (2 * math.log(base))
        for turns in YARN_TURNS
    )
    first, last = max(math.floor(first), 0), min(math.ceil(last), width - 1)
    return np.clip((np.arange(width // 2) - first) / max(last - first, 0.001), 0, 1)
