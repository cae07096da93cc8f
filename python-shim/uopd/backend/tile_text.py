"""Carries a tiled program through tinygrad.

tinygrad's passes would reorder a pipeline, and take seconds over a tile's thousands of ops. So
they get the kernel as it was, and find its buffers and its estimates. The tiled program rides
along among the kernel's applied opts, and `render` puts it in the plain one's place.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from tinygrad.dtype import AddrSpace, DType, dtypes, strong_dtype
from tinygrad.uop.ops import KernelInfo, Ops, UOp

from uopd.backend import text


@dataclass(frozen=True)
class Tiled:
    name: str
    body: str = field(repr=False)
    labels: tuple[tuple[int | str, int], ...] = field(repr=False)  # by `identity`


def concrete(dtype: DType) -> DType:
    return dtypes.int32 if dtype is dtypes.weakint else strong_dtype(dtype)


def identity(parameter: UOp) -> int | str:
    """A scalar gets its slot only later."""
    scalar = parameter.arg.addrspace is AddrSpace.ALU
    return str(parameter.expr) if scalar else int(parameter.arg.slot)


def render(uops: Sequence[UOp]) -> str | None:
    """The text of a kernel that `tiles.choose` took, or None."""
    kernel = uops[-1].arg
    if not isinstance(kernel, KernelInfo):
        return None
    if not (tiled := next((opt for opt in kernel.applied_opts if isinstance(opt, Tiled)), None)):
        return None
    labels = dict(tiled.labels)
    parameters = sorted((uop for uop in uops if uop.op is Ops.PARAM), key=lambda uop: uop.arg.slot)
    if set(map(identity, parameters)) != set(labels):  # a later pass found one to be of no use
        return None
    lines = [f"program {kernel.function_name[:24]}_{tiled.name}"]
    for uop in parameters:
        dtype = text.DTYPES[concrete(uop.dtype)]
        scalar = uop.arg.addrspace is AddrSpace.ALU
        rest = (
            f"scalar {dtype} {uop.vmin} {uop.vmax}"
            if scalar
            else f"buffer {dtype} {uop.max_numel()}"
        )
        lines.append(f"%{labels[identity(uop)]} = {rest}")
    return "\n".join((*lines, tiled.body, ""))
