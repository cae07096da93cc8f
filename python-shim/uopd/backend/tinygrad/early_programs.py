"""Gives the daemon each of a run's programs as soon as it is written.

tinygrad lowers all the kernels, and then creates each program at its turn. Created early, those
that are too large to interpret compile side by side, and while the rest are still being lowered.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import cast

from tinygrad.codegen import to_program, to_program_cache, to_program_key
from tinygrad.device import Device
from tinygrad.helpers import to_tuple
from tinygrad.renderer import Renderer
from tinygrad.uop.ops import Ops, UOp

from uopd.backend import compiler, disk, workers
from uopd.backend.tinygrad.device import UOPDDevice


def create(calls: Sequence[UOp], given: set[UOp]) -> None:
    """The `given` calls are tinygrad's, and the others come from regions."""
    for names in compiler.devices_of(calls):
        own = [call for call in calls if call.src[1:] and call.src[1].device == names]
        new = (call.src[0] for call in own if call not in given)
        planned = [body for body in new if body.op is Ops.PROGRAM]
        kernels = [call.src[0] for call in own if call.src[0].op is Ops.SINK]
        devices = [cast(UOPDDevice, Device[name]) for name in to_tuple(names)]
        programs = itertools.chain(dict.fromkeys(planned), lowered(kernels, devices[0].renderer))
        created = []
        with contextlib.suppress(Exception):  # it fails again at its turn, which may never come
            for program in programs:
                text = program.src[3].arg.decode()
                created += [each.connection.program(text) for each in devices]
        devices[0].early_programs = created or devices[0].early_programs


def lowered(kernels: Iterable[UOp], renderer: Renderer) -> Iterator[UOp]:
    """Yields the programs that tinygrad does not have yet, and puts them in its cache. If all are
    on disk, no other process is started."""
    missing = []
    for ast in dict.fromkeys(kernels):
        if (key := to_program_key(ast, renderer)) in to_program_cache:
            continue
        is_kept = compiler.is_unscheduled(ast)  # no other kernel's program is written to disk
        if is_kept and (found := disk.read(disk.entry_of(compiler.key_on_disk(ast, renderer)))):
            to_program_cache[key] = found[0]
            yield found[0]
        else:
            missing.append(ast)
    missing.sort(key=compiler.terms_of, reverse=True)  # the largest take longest to compile
    tasks = [(ast, renderer) for ast in missing]
    for task, program in workers.in_parallel(to_program, tasks, "writing programs"):
        to_program_cache[to_program_key(*task)] = program
        yield program
