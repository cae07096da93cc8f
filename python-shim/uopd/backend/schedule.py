"""Chooses each kernel's schedule, unless BEAM or the kernel itself does.

`k.ren` is a UOPDRenderer, which has the device's `architecture`, `wave_size` and `workgroups`.
"""

from __future__ import annotations

from collections.abc import Callable
from math import prod

from tinygrad.codegen.opt import KernelOptError, Opt, OptOps
from tinygrad.codegen.opt.postrange import Scheduler
from tinygrad.uop.ops import AxisType, UOp

ROW_THREADS = 32
MOST_UNROLLED = 9

# With more results than this there are threads enough without sharing a row among them.
MOST_ROWS = 1 << 18


def choose(k: Scheduler, default: Callable[[Scheduler], Scheduler]) -> Scheduler:
    """Schedules `k`. `default` is tinygrad's own choice, and leaves its argument unchanged."""
    return wave_per_row(k) or default(k)


def wave_per_row(k: Scheduler) -> Scheduler | None:
    """A wave reads each row of a reduction side by side, in wide loads."""
    reductions = k.ranges_of(AxisType.REDUCE)
    if not k.ren.has_local or len(reductions) != 1 or len(k.reduceops) != 1:
        return None
    length = k.full_shape[k.rngs.index(reductions[0])]
    if not isinstance(length, int) or reuses_every_input(k, reductions[0]):
        return None
    width = next((width for width in (8, 2) if length % (width * ROW_THREADS) == 0), None)
    if width is None or prod(int(axis.vmax) + 1 for axis in k.rngs) > MOST_ROWS * length:
        return None
    k = k.copy()
    rest = length // (width * ROW_THREADS)
    try:
        k.apply_opt(Opt(OptOps.UNROLL, 0, width))
        k.apply_opt(Opt(OptOps.GROUP, 0, ROW_THREADS))
        if amount := next((n for n in range(MOST_UNROLLED, 1, -1) if rest % n == 0), None):
            k.apply_opt(Opt(OptOps.UNROLL, len(k.unrollable_dims) - 1, amount))
    except KernelOptError:
        return None
    return k


def reuses_every_input(k: Scheduler, reduction: UOp) -> bool:
    """Whether the kernel is like a matrix product, which gains more from tiles than from rows."""
    axes = set(k.rngs)
    return not any(axes <= set(read.ranges) for read in k.bufs if reduction in read.ranges)
