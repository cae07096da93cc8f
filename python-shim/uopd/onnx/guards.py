"""Makes a call fail if one of its indices is outside the table that it looks up.

tinygrad gives zeros for such an index. A guard is a small program beside the lookup, which reads
the indices and makes an access out of bounds for each bad one. The daemon checks that access, so
the call fails on every path, with an error that has the program's name.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass

from tinygrad.dtype import DType
from tinygrad.helpers import ceildiv
from tinygrad.tensor import Tensor

from uopd.backend.ir.values import DTYPES

MOST_THREADS = 256
LONGEST_LABEL = 24  # a program's name has at most 63 characters

PROGRAM = """program {name}
%0 = buffer {dtype} {count}
%1 = const i32 {blocks}
%2 = block i32 %1 0
%3 = thread i32 0 {threads}
%4 = const i32 {threads}
%5 = mul i32 %2 %4
%6 = add i32 %5 %3
%7 = const i32 {count}
%8 = lt bool %6 %7
%9 = const {dtype} 0
%10 = load {dtype} %0 %6 %8 %9
%11 = const {dtype} {least}
%12 = const {dtype} {most}
%13 = lt bool %10 %11
%14 = lt bool %12 %10
%15 = or bool %13 %14
%16 = const i32 0
%17 = where i32 %15 %7 %16
%18 = load {dtype} %0 %17
"""


@dataclass(frozen=True, eq=False)
class Guard:
    """Each of `indices` must be from `least` up to below `rows`."""

    indices: Tensor
    least: int
    rows: int

    def program(self, source: str) -> Callable[[int], str]:
        """Returns what gives the text of a program over some callers' indices. `source` says what
        those come from."""
        label = re.sub(r"\W", "_", source, flags=re.ASCII)[:LONGEST_LABEL]
        name = f"{label}_must_be_{'' if self.least else 'from_0_and_'}below_{self.rows}"
        count, allowed = int(self.indices.numel()), range(self.least, self.rows)
        return functools.partial(_text, name, self.indices.dtype, allowed, count)


def _text(name: str, dtype: DType, allowed: range, indices: int, callers: int) -> str:
    count = indices * callers
    threads = min(count, MOST_THREADS)
    return PROGRAM.format(
        name=name,
        dtype=DTYPES[dtype],
        count=count,
        threads=threads,
        blocks=ceildiv(count, threads),
        least=max(allowed.start, dtype.min),
        most=min(allowed.stop - 1, dtype.max),
    )
