"""The compiler's passes, in order: over a whole capture, and over each kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import cast

from tinygrad.codegen import to_program_key
from tinygrad.codegen.opt.heuristic import hand_coded_optimizations
from tinygrad.codegen.opt.postrange import Scheduler
from tinygrad.device import Device
from tinygrad.helpers import BEAM, DEBUG, NOOPT, SPEC, Context, getenv
from tinygrad.renderer import Renderer
from tinygrad.uop.ops import KernelInfo, Ops, UOp
from tinygrad.uop.spec import spec_tensor, type_verify

from uopd.backend.analysis.axes import points
from uopd.backend.analysis.chip import Chip
from uopd.backend.analysis.kernel import (
    Kernel,
    Sharing,
    UnsupportedError,
    indexed,
    is_plain,
    simplified,
)
from uopd.backend.disk import WITHOUT, kept
from uopd.backend.emit.program import as_tinygrads, estimates_of
from uopd.backend.ir.values import Program
from uopd.backend.renderer import UOPDRenderer
from uopd.backend.schedules import choice, plain
from uopd.backend.schedules.cost import Candidate

LARGE = 1 << 18  # terms
Lowering = Callable[[UOp, Renderer], UOp]  # tinygrad's, from a sink to a PROGRAM


@dataclass(frozen=True)
class Scheduled(KernelInfo):
    """Keeps the schedule's name with a kernel, while tinygrad lowers it."""

    schedule: str = ""


def chip_of(renderer: Renderer) -> Chip:
    return cast(UOPDRenderer, renderer).chip


def reshape(linear: UOp, held: set[UOp], replays: bool) -> UOp:
    """Redraws the borders between kernels. `held` are the buffers that outlive a run. Small kernels
    are fused only in what `replays`. A search gets the kernels as they are."""
    devices = {call.src[1].device for call in linear.src if call.src[0].op is Ops.SINK}
    if NOOPT or BEAM or getenv("JITBEAM") or len(devices) != 1:
        return linear
    device = devices.pop()
    if not isinstance(device, str) or device.partition(":")[0] != "UOPD":
        return linear
    return reshaped(linear, held, replays, Device[device].renderer)


def reshaped(linear: UOp, held: set[UOp], replays: bool, renderer: Renderer) -> UOp:
    chip = chip_of(renderer)
    if any(is_large(call.src[0]) for call in linear.src):
        linear = linear.replace(src=tuple(redrawn(list(linear.src), held, renderer)))
    if replays and chip.is_gpu:
        from uopd.backend.regions import fusion, pairs

        if "pairs" not in WITHOUT:
            linear = pairs.pair(linear, chip.threads)
        if "fusion" not in WITHOUT:
            linear = fusion.fuse(linear, held, chip.threads)
    return linear


def redrawn(calls: list[UOp], held: set[UOp], renderer: Renderer) -> list[UOp]:
    """Attention is written last, so that it too can store its results as their reader wants."""
    from uopd.backend.regions import attention, layouts, repeats, splitting, squares
    from uopd.backend.regions.flow import Flow

    chip = chip_of(renderer)

    def groups(flow: Flow) -> list[squares.Group]:
        large = {call for call in flow.calls if is_large(call.src[0])}
        return [] if "attention" in WITHOUT else list(squares.groups_of(flow, large))

    def splits(flow: Flow, rule: splitting.Rule) -> dict[int, list[UOp]]:
        large = ((n, call) for n, call in enumerate(flow.calls) if is_large(call.src[0]))
        wanted = ((n, call) for n, call in large if n not in fusing and "splitting" not in WITHOUT)
        return {n: splitting.split(call, rule, renderer, chip) for n, call in wanted}

    def with_copies(flow: Flow, replacements: dict[int, list[UOp]]) -> Flow:
        changed = flow.replaced(replacements)
        return layouts.forward_copies(changed, set(changed.calls) - set(flow.calls), chip)

    flow, fusing = Flow(calls, held), set[int]()
    flow = flow.replaced(splits(flow, splitting.untangled))
    for group in groups(flow):
        if attention.plan(flow, group, chip)[0]:
            fusing.update(*group)
    flow = with_copies(flow, splits(flow, splitting.cheapest))
    fused = (attention.fuse(flow, group, renderer, chip) for group in groups(flow) if fusing)
    flow = with_copies(flow, {n: new for each in fused for n, new in each.items()})
    return list(repeats.without_repeats(flow).calls)


@functools.lru_cache(maxsize=4096)
def is_large(ast: UOp) -> bool:
    """Whether it has a reduction, and enough work that another wait might pay."""
    sums = [uop for uop in ast.toposort() if uop.op is Ops.REDUCE] if is_plain(ast) else []
    outputs = ast.src[0].ended_ranges if sums else ()
    return any(points({*outputs, *each.src[0].ranges}) >= LARGE for each in sums)


def is_unscheduled(ast: UOp) -> bool:
    """Whether neither the user, a search nor the kernel itself has a say in its schedule."""
    if ast.op is not Ops.SINK or ast.tag is not None or not isinstance(ast.arg, KernelInfo):
        return False
    return not (NOOPT or ast.arg.beam or ast.arg.applied_opts or ast.arg.opts_to_apply is not None)


def compile_kernel(ast: UOp, renderer: Renderer, lower: Lowering) -> UOp:
    """Returns tinygrad's PROGRAM."""
    return kept((*to_program_key(ast, renderer), SPEC.value), lambda: lowered(ast, renderer, lower))


def lowered(ast: UOp, renderer: Renderer, lower: Lowering) -> UOp:
    if SPEC:
        type_verify(ast, spec_tensor)
    scheduler = Scheduler(simplified(indexed(ast), split_axes=True), renderer)
    scheduler.convert_loop_to_global()
    schedule, written = choose(scheduler)
    name = None if ast.arg.name == KernelInfo.name else ast.arg.name
    if isinstance(written, Program):
        sink = scheduler.get_optimized_ast(name)
        sink = sink.replace(arg=replace(sink.arg, estimates=estimates_of(Kernel(sink))))
        return as_tinygrads(written, sink, schedule, renderer)
    sink = Scheduler(written, renderer).get_optimized_ast(name)
    with Context(SPEC=0):  # it is for unscheduled kernels, and the daemon verifies the rest
        return lower(sink.replace(arg=Scheduled(**vars(sink.arg), schedule=schedule)), renderer)


def choose(scheduler: Scheduler) -> tuple[str, Program | UOp]:
    """The cheapest candidate that can be written. DEBUG=3 shows why others were not."""
    chip, refusals = chip_of(scheduler.ren), list[str]()
    if isinstance(info := scheduler.ast.arg, Sharing):
        chip = replace(chip, workgroups=max(int(chip.workgroups * info.share), 1))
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
