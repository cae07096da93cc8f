"""Makes a call fail if one of its indices is outside its table, where tinygrad would give zeros."""

from __future__ import annotations

import re
from dataclasses import dataclass

from tinygrad.tensor import Tensor

from uopd.backend.tinygrad.capture import Extent
from uopd.checks import Check

LONGEST_LABEL = 24  # a program's name has at most 63 characters


@dataclass(frozen=True, eq=False)
class Guard:
    """Each of `indices` must be from `least` up to below `rows`."""

    indices: Tensor
    least: int
    rows: int

    def check(self, source: str, extent: Extent) -> Check:
        """`source` says what the indices come from, and `extent` where they are stored."""
        label = re.sub(r"\W", "_", source, flags=re.ASCII)[:LONGEST_LABEL]
        name = f"{label}_must_be_{'' if self.least else 'from_0_and_'}below_{self.rows}"
        dtype = self.indices.dtype
        least, most = max(self.least, int(dtype.min)), min(self.rows - 1, int(dtype.max))
        return Check(name, extent, dtype, least, most)
