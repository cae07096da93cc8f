"""Chooses each kernel's schedule, unless BEAM or the kernel itself does.

`k.ren` is a UOPDRenderer, which has the device's `architecture`, `wave_size` and `workgroups`.
For measurement, UOPD_WITHOUT names rules to turn off, with commas between.
Rules are imported when they are first needed, which makes a new process start sooner.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from math import prod

from tinygrad.codegen.opt.postrange import Scheduler
from tinygrad.device import Device
from tinygrad.helpers import BEAM, NOOPT, getenv
from tinygrad.uop.ops import Ops, UOp

from uopd.backend import schedule_rows

WITHOUT = os.environ.get("UOPD_WITHOUT", "").split(",")


def reads_other_results(k: Scheduler) -> bool:
    """tinygrad's random counter does, in place, for its carry. It counts on being one thread."""
    stores = {u.src[0] for u in k.ast.backward_slice if u.op is Ops.STORE}
    written = {index.src[0] for index in stores if index.op is Ops.INDEX}
    return any(index.src[0] in written and index not in stores for index in k.bufs)


def thread_per_result(k: Scheduler) -> Scheduler | None:
    """The worker packs blocks of one thread into waves, so a small kernel needs no schedule."""
    small = prod(map(schedule_rows.size, k.rngs)) <= schedule_rows.chip_threads(k.ren)
    return k if small and not k.reduceops and not reads_other_results(k) else None


def in_tiles(k: Scheduler) -> Scheduler | None:
    from uopd.backend import tiles

    return tiles.choose(k)


GPU_RULES = {"flat": thread_per_result, "tiles": in_tiles, "rows": schedule_rows.choose}


def choose(k: Scheduler, default: Callable[[Scheduler], Scheduler]) -> Scheduler:
    """Schedules `k`. `default` is tinygrad's own choice, and leaves its argument unchanged."""
    if not k.ren.has_local:
        from uopd.backend import schedule_cpu

        return default(k) if "gangs" in WITHOUT else schedule_cpu.choose(k, default)
    chosen = (rule(k) for name, rule in GPU_RULES.items() if name not in WITHOUT)
    return next(filter(None, chosen), None) or default(k)


def shorten(linear: UOp, kept: set[UOp], device: str) -> UOp:
    """Fuses a capture's kernels, unless a search is to schedule them as they are."""
    from uopd.backend import fusion, fusion_pairs

    renderer = Device[device].renderer
    if not renderer.has_local or NOOPT or getenv("JITBEAM", BEAM.value):
        return linear
    chip = schedule_rows.chip_threads(renderer)
    if "pairs" not in WITHOUT:
        linear = fusion_pairs.pair(linear, chip)
    return linear if "fusion" in WITHOUT else fusion.fuse(linear, kept, chip)
