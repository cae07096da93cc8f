"""Makes a call fail if some of its integers are out of range.

A check is a small program that comes after a step's calls. It reads the integers, and makes an
access out of bounds for each bad one. The daemon checks that access, so the call fails on every
path, with an error that has the program's name.
"""

from __future__ import annotations

from typing import NamedTuple

from tinygrad.dtype import DType
from tinygrad.helpers import ceildiv

from uopd.backend.ir.values import DTYPES
from uopd.backend.tinygrad.capture import Call, Extent

MOST_THREADS = 256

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


class Check(NamedTuple):
    """Each integer in the extent must be from `least` to `most`."""

    name: str
    extent: Extent
    dtype: DType
    least: int
    most: int

    def call(self) -> Call:
        count = self.extent.size // self.dtype.itemsize
        threads = min(count, MOST_THREADS)
        text = PROGRAM.format(
            name=self.name,
            dtype=DTYPES[self.dtype],
            count=count,
            threads=threads,
            blocks=ceildiv(count, threads),
            least=self.least,
            most=self.most,
        )
        return Call(text, (self.extent,))
