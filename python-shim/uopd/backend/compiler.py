"""The compiler's passes, in order: over a whole capture, and over each kernel."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import cast

from tinygrad.codegen.opt.heuristic import hand_coded_optimizations
from tinygrad.codegen.opt.postrange import Scheduler
from tinygrad.device import Device
from tinygrad.helpers import BEAM, DEBUG, NOOPT, SPEC, Context, getenv
from tinygrad.renderer import Renderer
from tinygrad.uop.ops import KernelInfo, Ops, UOp
from tinygrad.uop.spec import spec_tensor, type_verify

from uopd.backend.analysis.chip import Chip
from uopd.backend.analysis.kernel import Kernel, UnsupportedError, indexed, simplified
from uopd.backend.emit.program import as_tinygrads
from uopd.backend.ir.values import Program
from uopd.backend.renderer import UOPDRenderer
from uopd.backend.schedules import choice, plain
from uopd.backend.schedules.choice import WITHOUT
from uopd.backend.schedules.cost import Candidate

Lowering = Callable[[UOp, Renderer], UOp]  # tinygrad's, from a sink to a PROGRAM


@dataclass(frozen=True)
class Scheduled(KernelInfo):
    """Keeps the schedule's name with a kernel, while tinygrad lowers it."""

    schedule: str = ""


def chip_of(renderer: Renderer) -> Chip:
    return cast(UOPDRenderer, renderer).chip


def fuse_capture(linear: UOp, kept: set[UOp], device: str) -> UOp:
    """`kept` are the buffers that outlive a run. A search gets the kernels as they are."""
    from uopd.backend.regions import fusion, pairs

    chip = chip_of(Device[device].renderer)
    if not chip.is_gpu or NOOPT or getenv("JITBEAM", BEAM.value):
        return linear
    if "pairs" not in WITHOUT:
        linear = pairs.pair(linear, chip.threads)
    if "fusion" not in WITHOUT:
        linear = fusion.fuse(linear, kept, chip.threads)
    return linear


def is_unscheduled(ast: UOp) -> bool:
    """Whether neither the user, a search nor the kernel itself has a say in its schedule."""
    if ast.op is not Ops.SINK or ast.tag is not None or not isinstance(ast.arg, KernelInfo):
        return False
    return not (NOOPT or ast.arg.beam or ast.arg.applied_opts or ast.arg.opts_to_apply is not None)


def compile_kernel(ast: UOp, renderer: Renderer, lower: Lowering) -> UOp:
    """Returns tinygrad's PROGRAM."""
    if SPEC:
        type_verify(ast, spec_tensor)
    scheduler = Scheduler(simplified(indexed(ast), split_axes=True), renderer)
    scheduler.convert_loop_to_global()
    schedule, written = choose(scheduler)
    name = None if ast.arg.name == KernelInfo.name else ast.arg.name
    if isinstance(written, Program):
        sink = scheduler.get_optimized_ast(name)
        return as_tinygrads(written, Kernel(sink), schedule, renderer)
    sink = Scheduler(written, renderer).get_optimized_ast(name)
    with Context(SPEC=0):  # it is for unscheduled kernels, and the daemon verifies the rest
        return lower(sink.replace(arg=Scheduled(**vars(sink.arg), schedule=schedule)), renderer)


def choose(scheduler: Scheduler) -> tuple[str, Program | UOp]:
    """The cheapest candidate that can be written. DEBUG=3 shows why others were not."""
    chip, refusals = chip_of(scheduler.ren), list[str]()
    fallback = Candidate("tinygrad", 0, lambda: tinygrads_choice(scheduler))
    try:
        kernel = Kernel(scheduler.ast)
        candidates = choice.offers(kernel, chip, refusals)
        candidates.append(fallback._replace(cycles=plain.of_tinygrad(kernel, chip)))
    except UnsupportedError as reason:
        candidates, refusals = [fallback], [str(reason)]
    refused = set()
    for candidate in choice.ranked(candidates):
        if candidate.family in refused:
            continue
        try:
            written = candidate.write()
        except UnsupportedError as reason:
            refused.add(candidate.family)
            refusals.append(f"not {candidate.name}: {reason}")
            continue
        if DEBUG >= 3:
            print(
                f"uopd: {candidate.name}, about {candidate.cycles:.0f} cycles", *refusals, sep="; "
            )
        return candidate.name, written
    raise AssertionError("tinygrad's schedule takes any kernel")


def tinygrads_choice(scheduler: Scheduler) -> UOp:
    if not any(uop.op is Ops.STAGE for uop in scheduler.ast.backward_slice):
        scheduler = hand_coded_optimizations(scheduler)
    options = {"applied_opts": (*scheduler.applied_opts,)}
    info = replace(scheduler.ast.arg, dont_use_locals=scheduler.dont_use_locals, **options)
    return scheduler.ast.replace(arg=info)
